# Mixtral 8x22B.
hub_ids: [mistralai/Mixtral-8x22B-v0.1, mistralai/Mixtral-8x22B-Instruct-v0.1]
architectures: [MixtralForCausalLM]
num_experts: 8
num_experts_per_tok: 2
hidden_size: 6144
moe_intermediate_size: 16384
num_hidden_layers: 56
hidden_act: silu
max_position_embeddings: 65536
dtype: bfloat16
other_weights: 8.6GiB  # at least
