# About a minute on two CPU cores.
name: Quick CPU sweep
device: cpu
models: [granite-3.0-1b-a400m]
layouts:
  - {name: one device}
  - {name: EP4, tp: 4, ep: true}
precisions: [bf16]
backends: [cpu]
routings: [balanced, power-law]
tokens: [1, 3, 8, 24, 32, 100]
tune_max_num_tokens: 32
