# Gemma 4 26B-A4B.
hub_ids: [google/gemma-4-26B-A4B]
architectures: [Gemma4ForConditionalGeneration]
model_type: gemma4_text
vocab_size: 262144
hidden_size: 2816
num_hidden_layers: 30
tie_word_embeddings: true
max_position_embeddings: 262144

num_experts: 128
top_k_experts: 8
moe_intermediate_size: 704
enable_moe_block: true
intermediate_size: 2112
hidden_activation: gelu_pytorch_tanh

num_attention_heads: 16
num_key_value_heads: 8
head_dim: 256
global_head_dim: 512
num_global_key_value_heads: 2
sliding_window: 1024
sliding_window_pattern: 6

dtype: bfloat16
vision_config: {hidden_size: 1152, num_hidden_layers: 27, intermediate_size: 4304, model_type: gemma4_vision}
