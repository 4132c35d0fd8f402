# gpt-oss-20b. Its family implies a clamped SwiGLU and biases.
hub_ids: [openai/gpt-oss-20b]
architectures: [GptOssForCausalLM]
num_experts: 32
num_experts_per_tok: 4
hidden_size: 2880
moe_intermediate_size: 2880
num_hidden_layers: 24
model_type: gpt_oss
max_position_embeddings: 131072
quantization_config: {quant_method: mxfp4}
other_weights: 2.4GiB  # at least
