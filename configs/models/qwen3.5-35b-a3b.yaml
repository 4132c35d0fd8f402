# Qwen3.5-35B-A3B.
hub_ids: [Qwen/Qwen3.5-35B-A3B]
architectures: [Qwen3_5MoeForConditionalGeneration]
model_type: qwen3_5_moe_text
vocab_size: 248320
hidden_size: 2048
num_hidden_layers: 40
max_position_embeddings: 262144

num_experts: 256
num_experts_per_tok: 8
moe_intermediate_size: 512
shared_expert_intermediate_size: 512
hidden_act: silu
mtp_num_hidden_layers: 1

num_attention_heads: 16
num_key_value_heads: 2
head_dim: 256
attn_output_gate: true
full_attention_interval: 4
linear_conv_kernel_dim: 4
linear_num_key_heads: 16
linear_key_head_dim: 128
linear_num_value_heads: 32
linear_value_head_dim: 128
mamba_ssm_dtype: float32
rope_parameters:
  partial_rotary_factor: 0.25
  mrope_section: [11, 11, 10]

dtype: bfloat16
vision_config: {hidden_size: 1152, depth: 27, intermediate_size: 4304, spatial_merge_size: 2}
