# With the tuning cap raised to 32,768, vLLM wanted 12.22 GiB and had 9.68 GiB free.
# https://github.com/vllm-project/vllm/pull/53186
model: glm-5.2-nvfp4
gpu: B200
tensor_parallel_size: 2
prefill_context_parallel_size: 2
enable_expert_parallel: true
max_num_batched_tokens: 32768
max_model_len: 4096
moe_backend: flashinfer_cutlass
tune_max_num_tokens: 32768
# The 9.68 GiB, with what was allocated by then: 3.55 GiB for FlashInfer's tuner, and 1.73 GiB of input and output.
memory_budget: 14.96GiB
