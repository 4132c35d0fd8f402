# DeepSeek-V4-Flash, whose experts are MXFP4.
hub_ids: [deepseek-ai/DeepSeek-V4-Flash]
architectures: [DeepseekV4ForCausalLM]
num_experts: 256
num_experts_per_tok: 6
hidden_size: 4096
moe_intermediate_size: 2048
n_shared_experts: 1
num_hidden_layers: 43
hidden_act: silu
swiglu_limit: 10
max_position_embeddings: 1048576
quantization_config: {quant_method: mxfp4}
other_weights: 2.5GiB  # at least
