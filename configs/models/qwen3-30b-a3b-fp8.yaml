# Qwen3-30B-A3B in block FP8.
hub_ids: [Qwen/Qwen3-30B-A3B-FP8]
architectures: [Qwen3MoeForCausalLM]
model_type: qwen3_moe
norm_topk_prob: true
vocab_size: 151936
hidden_size: 2048
num_hidden_layers: 48
max_position_embeddings: 40960

num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
intermediate_size: 6144
hidden_act: silu

num_attention_heads: 32
num_key_value_heads: 4
head_dim: 128

quantization_config:
  quant_method: fp8
  weight_block_size: [128, 128]
