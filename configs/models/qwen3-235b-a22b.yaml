# Qwen3-235B-A22B.
hub_ids: [Qwen/Qwen3-235B-A22B]
architectures: [Qwen3MoeForCausalLM]
num_experts: 128
num_experts_per_tok: 8
hidden_size: 4096
moe_intermediate_size: 1536
num_hidden_layers: 94
hidden_act: silu
max_position_embeddings: 40960
dtype: bfloat16
other_weights: 14.0GiB  # at least
