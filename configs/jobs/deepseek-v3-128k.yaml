# With no cap, a 128k context led a tuner to build shapes of over a million tokens.
# https://github.com/NVIDIA/TensorRT-LLM/pull/12523
# That was in TensorRT-LLM. This vLLM layout gathers as many: whole prompts, on eight DP ranks.
model: deepseek-v3
gpu: H200
data_parallel_size: 8
enable_expert_parallel: true
max_model_len: 131072
max_num_batched_tokens: 131072
moe_backend: flashinfer_cutlass
tune_max_num_tokens: auto
