# IBM Granite 3.0 1B-A400M: small enough to tune on a CPU.
hub_ids: [ibm-granite/granite-3.0-1b-a400m-base, ibm-granite/granite-3.0-1b-a400m-instruct]
architectures: [GraniteMoeForCausalLM]
num_experts: 32
num_experts_per_tok: 8
hidden_size: 1024
moe_intermediate_size: 512
num_hidden_layers: 24
hidden_act: silu
max_position_embeddings: 4096
dtype: bfloat16
other_weights: 0.1GiB  # at least
