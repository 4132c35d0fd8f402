# Nemotron 3 Nano, whose experts have no gate.
hub_ids: [nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16]
architectures: [NemotronHForCausalLM]
model_type: nemotron_h
vocab_size: 131072
hidden_size: 2688
num_hidden_layers: 52
hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
max_position_embeddings: 262144

n_routed_experts: 128
num_experts_per_tok: 6
moe_intermediate_size: 1856
n_shared_experts: 1
moe_shared_expert_intermediate_size: 3712
intermediate_size: 1856
mlp_hidden_act: relu2
n_group: 1

num_attention_heads: 32
num_key_value_heads: 2
head_dim: 128
mamba_num_heads: 64
mamba_head_dim: 64
ssm_state_size: 128
n_groups: 8
conv_kernel: 4
mamba_ssm_cache_dtype: float32

dtype: bfloat16
