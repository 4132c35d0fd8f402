"""FlashInfer's CUTLASS fused MoE. docs/flashinfer.md describes the backend."""
