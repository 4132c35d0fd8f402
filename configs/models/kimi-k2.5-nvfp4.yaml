# Kimi K2.5 in NVIDIA's NVFP4.
hub_ids: [nvidia/Kimi-K2.5-NVFP4]
architectures: [DeepseekV3ForCausalLM]
num_experts: 384
num_experts_per_tok: 8
hidden_size: 7168
moe_intermediate_size: 2048
n_shared_experts: 1
num_hidden_layers: 61
first_k_dense_replace: 1
hidden_act: silu
max_position_embeddings: 262144
quantization_config: {quant_algo: NVFP4}
other_weights: 17.2GiB  # at least
