# Llama 4 Scout.
hub_ids: [meta-llama/Llama-4-Scout-17B-16E-Instruct]
architectures: [Llama4ForConditionalGeneration]
model_type: llama4_text
vocab_size: 202048
hidden_size: 5120
num_hidden_layers: 48
max_position_embeddings: 10485760

num_local_experts: 16
num_experts_per_tok: 1
intermediate_size: 8192
intermediate_size_mlp: 16384
hidden_act: silu

num_attention_heads: 40
num_key_value_heads: 8
head_dim: 128
attention_chunk_size: 8192

dtype: bfloat16
vision_config: {hidden_size: 1408, num_hidden_layers: 34, intermediate_size: 5632}
