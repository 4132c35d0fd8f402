"""Which kind of attention, or what in its place, each of a model's layers has."""

from enum import Enum, auto

from moe_autotune.core.values import shown
from moe_autotune.readers.models.body.keys import Keys, UnknownShapeError


class Kind(Enum):
    FULL = auto()
    SLIDING = auto()
    CHUNKED = auto()
    RECURRENT = auto()  # Mamba, linear attention or a short convolution
    NONE = auto()  # a layer that is only an MLP, or only experts


_BY_NAME = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention", "*"), Kind.FULL),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), Kind.FULL),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), Kind.RECURRENT),
    **dict.fromkeys(("moe", "mlp", "E", "-"), Kind.NONE),
    "sliding_attention": Kind.SLIDING,
    "chunked_attention": Kind.CHUNKED,
}
WINDOW_KEYS = ("sliding_window", "sliding_window_size")


def listed_kinds(keys: Keys) -> list[object]:
    """The config's own name for each layer, if it lists them."""
    pattern = keys.config.get("hybrid_override_pattern")
    if isinstance(pattern, str):
        return list(pattern.upper())
    return keys.entries("layers_block_type") or keys.entries("layer_types")


def kind_named(name: object) -> Kind:
    if str(name) not in _BY_NAME:
        raise UnknownShapeError(f"its layers of type {shown(name)} are of a kind that is not known")
    return _BY_NAME[str(name)]


def find_kinds(keys: Keys, count: int) -> list[Kind]:
    listed = listed_kinds(keys)
    if len(listed) >= count:
        return [kind_named(name) for name in listed[:count]]
    return [_kind_by_rule(keys, index) for index in range(count)]


def _kind_by_rule(keys: Keys, index: int) -> Kind:
    number = index + 1
    if recurrent := keys.section("linear_attn_config").entries("kda_layers"):
        return Kind.RECURRENT if number in recurrent else Kind.FULL
    if period := keys.size("full_attention_interval", "layer_group_size"):
        return Kind.RECURRENT if number % period else Kind.FULL
    if period := keys.size("attn_layer_period"):
        return Kind.FULL if index % period == keys.size("attn_layer_offset") else Kind.RECURRENT
    if keys.entry("attn_type_list", index) == 0:
        return Kind.RECURRENT
    if keys.size("attention_chunk_size") and keys.quirks.chunks_attention:
        has_rope = keys.entry("no_rope_layers", index)
        has_rope = number % (keys.size("no_rope_layer_interval") or 4) if has_rope is None else has_rope
        return Kind.CHUNKED if has_rope else Kind.FULL
    return Kind.SLIDING if _slides(keys, index) else Kind.FULL


def _slides(keys: Keys, index: int) -> bool:
    has_window = keys.size(*WINDOW_KEYS) and keys.config.get("use_sliding_window") is not False
    if not has_window or keys.size("kv_lora_rank", "o_lora_rank"):
        return False
    if keys.entries("hybrid_layer_pattern"):
        return bool(keys.entry("hybrid_layer_pattern", index))
    period = keys.size("sliding_window_pattern", "global_attn_every_n_layers")
    return not period or (index + 1) % period > 0
