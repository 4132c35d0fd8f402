# Qwen3.5-122B-A10B.
hub_ids: [Qwen/Qwen3.5-122B-A10B]
architectures: [Qwen3_5MoeForConditionalGeneration]
num_experts: 256
num_experts_per_tok: 8
hidden_size: 3072
moe_intermediate_size: 1024
n_shared_experts: 1
num_hidden_layers: 48
hidden_act: silu
max_position_embeddings: 262144
dtype: bfloat16
other_weights: 4.8GiB  # at least
