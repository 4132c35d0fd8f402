# GLM-5.2.
hub_ids: [zai-org/GLM-5.2]
architectures: [GlmMoeDsaForCausalLM]
num_experts: 256
num_experts_per_tok: 8
hidden_size: 6144
moe_intermediate_size: 2048
n_shared_experts: 1
num_hidden_layers: 78
first_k_dense_replace: 3
hidden_act: silu
max_position_embeddings: 1048576
dtype: bfloat16
other_weights: 32.7GiB  # at least
