"""FlashInfer's CUTLASS fused MoE. docs/developers/engines.md describes the backend."""
