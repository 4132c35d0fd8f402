"""A lower bound on a model's weights outside its routed experts, from its config.

It counts embeddings, attention projections and shared experts. It leaves out dense layers, state-space and
linear-attention layers and other towers, whose shapes no common keys give.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from moe_autotune.planning.model import Model
from moe_autotune.problem import MAX_WIDTH, Problem
from moe_autotune.readers.values import count_or_none, parse_bytes

_WIDE_BYTES = 2  # what embeddings take, and whatever a quantizer left alone


def least_other_bytes(config: Mapping[str, Any], model: Model, is_left_wide: Callable[[str], bool]) -> int:
    """`is_left_wide` says whether the quantization config leaves a layer's module of that name alone."""
    if "other_weights" in config:  # our presets
        return parse_bytes(config["other_weights"], "other_weights")
    expert = Problem(
        num_experts=1,
        top_k=1,
        hidden_size=model.hidden_size,
        intermediate_size=model.intermediate_size,
        precision=model.precision,
        activation=model.activation,
    )
    narrow_bytes = min(expert.expert_bytes / expert.expert_parameters, _WIDE_BYTES)
    parameters = {
        "self_attn.o_proj": _attention_layers(config) * _attention_parameters(config),
        "mlp.shared_experts.down_proj": model.num_moe_layers * model.num_shared_experts * expert.expert_parameters,
    }
    tables = 2 if config.get("tie_word_embeddings") is False else 1
    embedding_bytes = tables * _size(config, "vocab_size") * _size(config, "hidden_size") * _WIDE_BYTES
    sizes = (count * (_WIDE_BYTES if is_left_wide(name) else narrow_bytes) for name, count in parameters.items())
    return embedding_bytes + int(sum(sizes))


def _attention_layers(config: Mapping[str, Any]) -> int:
    """Those of the config's main shape. Beside latent attention, sliding-window layers may have another."""
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return pattern.count("*")
    for key in ("layers_block_type", "layer_types"):
        if isinstance(kinds := config.get(key), list):
            unlike = "linear|sliding" if config.get("kv_lora_rank") else "linear"
            return sum("attention" in str(kind) and not re.search(unlike, str(kind)) for kind in kinds)
    period = _size(config, "attn_layer_period") or _size(config, "full_attention_interval") or 1
    return _size(config, "num_hidden_layers") // period


def _attention_parameters(config: Mapping[str, Any]) -> int:
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    query_rank, latent = _size(config, "q_lora_rank"), _size(config, "kv_lora_rank")
    if latent:  # multi-head latent attention
        plain, rotary, value = (_size(config, f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        query = heads * (plain + rotary)
        query = query_rank * (hidden + query) if query_rank else hidden * query
        return query + hidden * (latent + rotary) + latent * heads * (plain + value) + heads * value * hidden
    if query_rank or not heads:
        return 0
    # Only the query and output projections, since layers may share keys and values.
    head = _size(config, "head_dim") or hidden // heads
    return hidden * heads * (head + (_size(config, "v_head_dim") or head))


def _size(config: Mapping[str, Any], key: str) -> int:
    """0 for a key that is absent or makes no sense, which only loosens the bound."""
    return count_or_none(config.get(key), most=MAX_WIDTH) or 0
