name: Qwen3-30B-A3B
device: cuda
gpu: H100  # what --dry-run plans for
models: [qwen3-30b-a3b]
layouts:
  - {name: one device}
  - {name: TP2, tp: 2}
precisions: [bf16, fp8_block]
backends: [triton, vllm_triton, flashinfer_cutlass]
routings: [power-law]
tokens: [1, 4, 16, 48, 128, 512, 1100, 4096, 8192, 16384]
max_num_batched_tokens: 16384
