# gpt-oss-120b. Its family implies a clamped SwiGLU and biases.
hub_ids: [openai/gpt-oss-120b]
architectures: [GptOssForCausalLM]
num_experts: 128
num_experts_per_tok: 4
hidden_size: 2880
moe_intermediate_size: 2880
num_hidden_layers: 36
model_type: gpt_oss
max_position_embeddings: 131072
quantization_config: {quant_method: mxfp4}
other_weights: 2.5GiB  # at least
