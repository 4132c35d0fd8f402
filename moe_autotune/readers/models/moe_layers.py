"""Which of a model's layers have routed experts. The spellings are those of transformers' MoE config classes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import parse_count, shown

MAX_LAYERS = 4096

# LongCat's `num_hidden_layers` counts each layer twice.
COUNT_KEYS = ("num_layers", "num_hidden_layers", "n_layers", "n_layer")
_LEADING_DENSE_KEYS = (
    *("first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "dense_mlp_idx", "moe_layer_start_index"),
    "moe_layer_num_skipped",
)
_EVERY_NTH_KEYS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_layer_frequency")


def find_moe_layers(config: Mapping[str, Any]) -> tuple[list[int], str] | None:
    """The indices of the MoE layers and the keys that gave them, or None if the config does not count layers."""
    count_key = next((key for key in COUNT_KEYS if key in config), None)
    count = parse_count(config[count_key], count_key, most=MAX_LAYERS) if count_key else MAX_LAYERS
    for key, marks in _layer_marks(config):
        # Marks past the count are for speculative layers.
        return [index for index, mark in enumerate(marks[:count]) if mark], key
    if count_key is None:
        return None
    layers, keys = set(range(count)), [count_key]
    for key, kept in _rules(config, count):
        if not layers <= set(kept):
            layers &= set(kept)
            keys.append(key)
    return sorted(layers), ", ".join(keys)


def _layer_marks(config: Mapping[str, Any]) -> Iterator[tuple[str, list[bool]]]:
    """Keys that say of every layer whether it has experts."""
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        yield "hybrid_override_pattern", [letter == "E" for letter in pattern[:MAX_LAYERS].upper()]
    for key in ("mlp_layer_types", "layers_block_type", "layer_types", "moe_layer_freq"):
        if isinstance(kinds := config.get(key), list):
            marks = [bool(re.search("moe|^sparse$|^1$|^true$", str(kind).lower())) for kind in kinds[:MAX_LAYERS]]
            # In most families the middle two list kinds of attention, and say nothing of experts.
            if any(marks) or (kinds and key in ("mlp_layer_types", "moe_layer_freq")):
                yield key, marks


def _rules(config: Mapping[str, Any], count: int) -> Iterator[tuple[str, range | set[int]]]:
    """Keys that each rule out some layers, with the layers that they keep."""

    def number(key: str, least: int = 0) -> int:
        value = config.get(key, least)
        # ERNIE's vision models give one value for each modality.
        return parse_count(value[0] if isinstance(value, list) and value else value, key, least=least, most=MAX_LAYERS)

    for key in _LEADING_DENSE_KEYS:
        yield key, range(number(key), count)
    for key in _EVERY_NTH_KEYS:
        yield key, range(number(key, 1) - 1, count, number(key, 1))
    yield "moe_layer_freq", range(0, count, number("moe_layer_freq", 1))
    yield "expert_layer_period", range(number("expert_layer_offset"), count, number("expert_layer_period", 1))
    if config.get("moe_layer_end_index", -1) != -1:
        yield "moe_layer_end_index", range(number("moe_layer_end_index") + 1)
    for key in ("moe_layers", "moe_layers_enum"):
        if key in config:
            yield key, _indices(config[key], key)
    yield "mlp_only_layers", set(range(count)) - _indices(config.get("mlp_only_layers", []), "mlp_only_layers")


def _indices(value: object, key: str) -> set[int]:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list) or len(items) > MAX_LAYERS:
        raise InputError(f"{key} is {shown(value)}; it must list up to {MAX_LAYERS:,} layer numbers.")
    return {parse_count(item, f"An entry of {key}", least=0, most=MAX_LAYERS) for item in items}
