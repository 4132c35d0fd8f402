# gpt-oss-20b. Its family implies a clamped SwiGLU and biases.
hub_ids: [openai/gpt-oss-20b]
architectures: [GptOssForCausalLM]
model_type: gpt_oss
vocab_size: 201088
hidden_size: 2880
num_hidden_layers: 24
max_position_embeddings: 131072

num_local_experts: 32
num_experts_per_tok: 4
intermediate_size: 2880
hidden_act: silu
swiglu_limit: 7.0

num_attention_heads: 64
num_key_value_heads: 8
head_dim: 64
sliding_window: 128
sliding_window_pattern: 2

quantization_config: {quant_method: mxfp4}
