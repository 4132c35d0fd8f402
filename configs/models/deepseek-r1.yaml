# DeepSeek-R1, released in block FP8.
hub_ids: [deepseek-ai/DeepSeek-R1]
architectures: [DeepseekV3ForCausalLM]
model_type: deepseek_v3
vocab_size: 129280
hidden_size: 7168
num_hidden_layers: 61
max_position_embeddings: 163840

n_routed_experts: 256
num_experts_per_tok: 8
moe_intermediate_size: 2048
n_shared_experts: 1
first_k_dense_replace: 3
intermediate_size: 18432
hidden_act: silu
scoring_func: sigmoid
topk_method: noaux_tc
n_group: 8
num_nextn_predict_layers: 1

num_attention_heads: 128
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128

quantization_config:
  quant_method: fp8
  weight_block_size: [128, 128]
