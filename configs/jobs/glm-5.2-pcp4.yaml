# vLLM's profile run could not get a 24.43 GiB workspace while a freed segment of 24 GiB lay in the allocator's cache.
# https://github.com/vllm-project/vllm/issues/51071
model: glm-5.2-nvfp4
gpu: B200
prefill_context_parallel_size: 4
enable_expert_parallel: true
max_num_batched_tokens: 32768
max_model_len: 4096
moe_backend: flashinfer_cutlass
