# MiniMax-M2.5, released in block FP8.
hub_ids: [MiniMaxAI/MiniMax-M2.5]
architectures: [MiniMaxM2ForCausalLM]
num_experts: 256
num_experts_per_tok: 8
hidden_size: 3072
moe_intermediate_size: 1536
num_hidden_layers: 62
hidden_act: silu
max_position_embeddings: 196608
quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
other_weights: 4.4GiB  # at least
