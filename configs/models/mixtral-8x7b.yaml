# Mixtral 8x7B.
hub_ids: [mistralai/Mixtral-8x7B-v0.1, mistralai/Mixtral-8x7B-Instruct-v0.1]
architectures: [MixtralForCausalLM]
model_type: mixtral
vocab_size: 32000
hidden_size: 4096
num_hidden_layers: 32
max_position_embeddings: 32768

num_local_experts: 8
num_experts_per_tok: 2
intermediate_size: 14336
hidden_act: silu

num_attention_heads: 32
num_key_value_heads: 8

dtype: bfloat16
