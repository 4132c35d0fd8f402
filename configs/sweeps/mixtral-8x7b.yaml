name: Mixtral-8x7B
device: cuda
gpu: H100  # what --dry-run plans for
models: [mixtral-8x7b]
layouts:
  - {name: TP2, tp: 2}
  - {name: TP8, tp: 8}
precisions: [bf16, fp8]
backends: [triton, vllm_triton, flashinfer_cutlass]
routings: [power-law]
tokens: [1, 4, 16, 48, 128, 512, 1100, 4096, 8192, 16384]
max_num_batched_tokens: 16384
