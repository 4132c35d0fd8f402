# Mixtral 8x22B.
hub_ids: [mistralai/Mixtral-8x22B-v0.1, mistralai/Mixtral-8x22B-Instruct-v0.1]
architectures: [MixtralForCausalLM]
model_type: mixtral
vocab_size: 32000
hidden_size: 6144
num_hidden_layers: 56
max_position_embeddings: 65536

num_local_experts: 8
num_experts_per_tok: 2
intermediate_size: 16384
hidden_act: silu

num_attention_heads: 48
num_key_value_heads: 8

dtype: bfloat16
