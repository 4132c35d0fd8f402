# Llama 4 Scout.
hub_ids: [meta-llama/Llama-4-Scout-17B-16E-Instruct]
architectures: [Llama4ForConditionalGeneration]
num_experts: 16
num_experts_per_tok: 1
hidden_size: 5120
moe_intermediate_size: 8192
num_hidden_layers: 48
hidden_act: silu
max_position_embeddings: 10485760
dtype: bfloat16
other_weights: 6.6GiB  # at least
