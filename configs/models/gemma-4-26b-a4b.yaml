# Gemma 4 26B-A4B.
hub_ids: [google/gemma-4-26B-A4B]
architectures: [Gemma4ForConditionalGeneration]
num_experts: 128
num_experts_per_tok: 8
hidden_size: 2816
moe_intermediate_size: 704
num_hidden_layers: 30
hidden_act: gelu_pytorch_tanh
max_position_embeddings: 262144
dtype: bfloat16
other_weights: 2.6GiB  # at least
