# DeepSeek-R1, released in block FP8.
hub_ids: [deepseek-ai/DeepSeek-R1]
architectures: [DeepseekV3ForCausalLM]
num_experts: 256
num_experts_per_tok: 8
hidden_size: 7168
moe_intermediate_size: 2048
n_shared_experts: 1
num_hidden_layers: 61
first_k_dense_replace: 3
hidden_act: silu
max_position_embeddings: 163840
quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
other_weights: 16.4GiB  # at least
