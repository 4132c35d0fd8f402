# MiniMax-M2.5, released in block FP8.
hub_ids: [MiniMaxAI/MiniMax-M2.5]
architectures: [MiniMaxM2ForCausalLM]
model_type: minimax_m2
vocab_size: 200064
hidden_size: 3072
num_hidden_layers: 62
max_position_embeddings: 196608

num_local_experts: 256
num_experts_per_tok: 8
intermediate_size: 1536
hidden_act: silu
scoring_func: sigmoid
use_routing_bias: true
num_mtp_modules: 3

num_attention_heads: 48
num_key_value_heads: 8
head_dim: 128
rotary_dim: 64

quantization_config:
  quant_method: fp8
  weight_block_size: [128, 128]
