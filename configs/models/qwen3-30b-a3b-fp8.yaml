# Qwen3-30B-A3B in block FP8.
hub_ids: [Qwen/Qwen3-30B-A3B-FP8]
architectures: [Qwen3MoeForCausalLM]
num_experts: 128
num_experts_per_tok: 8
hidden_size: 2048
moe_intermediate_size: 768
num_hidden_layers: 48
hidden_act: silu
max_position_embeddings: 40960
quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
other_weights: 1.9GiB  # at least
