# Mixtral 8x7B.
hub_ids: [mistralai/Mixtral-8x7B-v0.1, mistralai/Mixtral-8x7B-Instruct-v0.1]
architectures: [MixtralForCausalLM]
num_experts: 8
num_experts_per_tok: 2
hidden_size: 4096
moe_intermediate_size: 14336
num_hidden_layers: 32
hidden_act: silu
max_position_embeddings: 32768
dtype: bfloat16
other_weights: 2.4GiB  # at least
