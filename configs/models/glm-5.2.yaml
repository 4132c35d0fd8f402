# GLM-5.2.
hub_ids: [zai-org/GLM-5.2]
architectures: [GlmMoeDsaForCausalLM]
model_type: glm_moe_dsa
vocab_size: 154880
hidden_size: 6144
num_hidden_layers: 78
max_position_embeddings: 1048576

n_routed_experts: 256
num_experts_per_tok: 8
moe_intermediate_size: 2048
n_shared_experts: 1
first_k_dense_replace: 3
intermediate_size: 12288
hidden_act: silu
scoring_func: sigmoid
topk_method: noaux_tc
n_group: 1
num_nextn_predict_layers: 1

num_attention_heads: 64
q_lora_rank: 2048
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
index_head_dim: 128
index_n_heads: 32
indexer_rope_interleave: true
index_topk_freq: 4
index_skip_topk_offset: 3

dtype: bfloat16
