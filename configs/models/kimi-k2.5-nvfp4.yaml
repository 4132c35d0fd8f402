# Kimi K2.5 in NVIDIA's NVFP4.
hub_ids: [nvidia/Kimi-K2.5-NVFP4]
architectures: [KimiK25ForConditionalGeneration]
model_type: deepseek_v3
vocab_size: 163840
hidden_size: 7168
num_hidden_layers: 61
max_position_embeddings: 262144

n_routed_experts: 384
num_experts_per_tok: 8
moe_intermediate_size: 2048
n_shared_experts: 1
first_k_dense_replace: 1
intermediate_size: 18432
hidden_act: silu
scoring_func: sigmoid
topk_method: noaux_tc
n_group: 1

num_attention_heads: 64
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128

quantization_config:
  quant_algo: NVFP4
  kv_cache_quant_algo: FP8
  ignore: ['*.self_attn*']
vision_config:
  vt_hidden_size: 1152
  vt_num_hidden_layers: 27
  vt_intermediate_size: 4304
  merge_kernel_size: [2, 2]
