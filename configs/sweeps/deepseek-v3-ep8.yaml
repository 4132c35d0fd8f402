name: DeepSeek-V3 with EP8
device: cuda
gpu: H200  # what --dry-run plans for
models: [deepseek-v3]
layouts:
  - {name: DP8 EP8, dp: 8, ep: true}
backends: [triton, vllm_triton, flashinfer_cutlass]
routings: [balanced, power-law, "power-law:1.2"]
tokens: [1, 8, 48, 128, 512, 1100, 4096, 8192, 16384, 65536]
max_num_batched_tokens: 8192
