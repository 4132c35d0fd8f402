# Qwen3-30B-A3B.
hub_ids: [Qwen/Qwen3-30B-A3B]
architectures: [Qwen3MoeForCausalLM]
num_experts: 128
num_experts_per_tok: 8
hidden_size: 2048
moe_intermediate_size: 768
num_hidden_layers: 48
hidden_act: silu
max_position_embeddings: 40960
dtype: bfloat16
other_weights: 2.6GiB  # at least
