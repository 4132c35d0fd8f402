# Nemotron 3 Nano, whose experts have no gate.
hub_ids: [nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16]
architectures: [NemotronHForCausalLM]
num_experts: 128
num_experts_per_tok: 6
hidden_size: 2688
moe_intermediate_size: 1856
num_hidden_layers: 52
hidden_act: relu2
moe_layers: [1, 3, 6, 8, 10, 13, 15, 17, 20, 22, 24, 27, 29, 31, 34, 36, 38, 40, 43, 45, 47, 49, 51]
max_position_embeddings: 262144
dtype: bfloat16
other_weights: 1.5GiB  # at least
