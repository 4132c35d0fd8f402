# Qwen3-235B-A22B.
hub_ids: [Qwen/Qwen3-235B-A22B]
architectures: [Qwen3MoeForCausalLM]
model_type: qwen3_moe
norm_topk_prob: true
vocab_size: 151936
hidden_size: 4096
num_hidden_layers: 94
max_position_embeddings: 40960

num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 1536
intermediate_size: 12288
hidden_act: silu

num_attention_heads: 64
num_key_value_heads: 4
head_dim: 128

dtype: bfloat16
