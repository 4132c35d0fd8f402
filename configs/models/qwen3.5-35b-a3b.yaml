# Qwen3.5-35B-A3B.
hub_ids: [Qwen/Qwen3.5-35B-A3B]
architectures: [Qwen3_5MoeForConditionalGeneration]
num_experts: 256
num_experts_per_tok: 8
hidden_size: 2048
moe_intermediate_size: 512
n_shared_experts: 1
num_hidden_layers: 40
hidden_act: silu
max_position_embeddings: 262144
dtype: bfloat16
other_weights: 2.4GiB  # at least
