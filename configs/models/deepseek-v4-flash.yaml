# DeepSeek-V4-Flash, whose experts are MXFP4.
hub_ids: [deepseek-ai/DeepSeek-V4-Flash]
architectures: [DeepseekV4ForCausalLM]
model_type: deepseek_v4
vocab_size: 129280
hidden_size: 4096
num_hidden_layers: 43
max_position_embeddings: 1048576

n_routed_experts: 256
num_experts_per_tok: 6
moe_intermediate_size: 2048
n_shared_experts: 1
hidden_act: silu
swiglu_limit: 10.0
expert_dtype: fp4
scoring_func: sqrtsoftplus
topk_method: noaux_tc
num_nextn_predict_layers: 1

num_attention_heads: 64
num_key_value_heads: 1
head_dim: 512
q_lora_rank: 1024
qk_rope_head_dim: 64
o_groups: 8
o_lora_rank: 1024
compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
  4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
index_head_dim: 128
index_n_heads: 64
sliding_window: 128

quantization_config:
  quant_method: fp8
  weight_block_size: [128, 128]
