# IBM Granite 3.0 1B-A400M: small enough to tune on a CPU.
hub_ids: [ibm-granite/granite-3.0-1b-a400m-base, ibm-granite/granite-3.0-1b-a400m-instruct]
architectures: [GraniteMoeForCausalLM]
model_type: granitemoe
vocab_size: 49152
hidden_size: 1024
num_hidden_layers: 24
tie_word_embeddings: true
max_position_embeddings: 4096

num_local_experts: 32
num_experts_per_tok: 8
intermediate_size: 512
hidden_act: silu

num_attention_heads: 16
num_key_value_heads: 8

dtype: bfloat16
