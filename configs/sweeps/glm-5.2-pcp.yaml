# PCP multiplies the tokens that reach the layer. The largest sizes here run in pieces, within the budget.
name: GLM-5.2 NVFP4 with PCP
device: cuda
gpu: B200  # what --dry-run plans for
models: [glm-5.2-nvfp4]
layouts:
  - {name: PCP4 EP4, pcp: 4, ep: true}
  - {name: TP2 PCP2 EP4, tp: 2, pcp: 2, ep: true}
backends: [flashinfer_cutlass]
routings: [balanced, power-law]
tokens: [1, 16, 128, 1100, 4096, 8192, 16384, 32768, 65536, 131072]
max_num_batched_tokens: 32768
memory_budget: 9.68GiB
