"""The matrices and the cache of one attention layer: grouped-query, latent (MLA) or DeepSeek-V4's compressed."""

from typing import NamedTuple

from moe_autotune.core.values import count_or_none, shown
from moe_autotune.readers.models.body.keys import MOST_SIZE, Keys, UnknownShapeError
from moe_autotune.readers.models.body.layer_kinds import WINDOW_KEYS, Kind
from moe_autotune.server.body import Attention, Matrix, Split, State

_GATE_KEYS = ("attn_output_gate", "attention_output_gate", "mla_use_output_gate")
_INDEX_SCALE_BYTES = 4
_COMPRESS_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


class Mixer(NamedTuple):
    """The part of a layer that mixes tokens."""

    matrices: tuple[Matrix, ...]
    cache: Attention | State | None
    rotary_size: int = 0


def read_attention(keys: Keys, kind: Kind, index: int) -> Mixer:
    if keys.size("o_lora_rank"):
        return _compressed(keys, index)
    if keys.size("kv_lora_rank"):
        return _latent(keys, kind, index)
    return _grouped_query(keys, kind, index)


def _grouped_query(keys: Keys, kind: Kind, index: int) -> Mixer:
    def own(name: str) -> int:
        """Windowed and full layers may have sizes of their own."""
        if kind is Kind.SLIDING:
            return keys.size(f"swa_{name}", name)
        return keys.size(f"global_{name}", name.replace("num_", "num_global_"), name)

    hidden = keys.hidden_size
    listed_heads = count_or_none(keys.entry("num_attention_heads_per_layer", index), most=MOST_SIZE)
    heads = listed_heads or own("num_attention_heads") or keys.heads
    cached_heads = own("num_key_value_heads") or keys.size("n_kv_heads", "num_attention_groups") or heads
    if kind is Kind.SLIDING and keys.quirks.doubles_sliding_heads and not keys.size("swa_num_key_value_heads"):
        cached_heads *= 2  # as its class does
    key_size = own("head_dim") or keys.size("attention_head_dim") or max(hidden // keys.heads, 1)
    value_size = own("v_head_dim") or key_size
    matrices = [
        Matrix("q_proj", heads * key_size, hidden, Split.OUTPUTS),
        Matrix("k_proj", cached_heads * key_size, hidden, Split.OUTPUTS, cached_heads),
        Matrix("v_proj", cached_heads * value_size, hidden, Split.OUTPUTS, cached_heads),
        Matrix("o_proj", hidden, heads * value_size, Split.INPUTS),
        *_output_gate(keys, heads * value_size),
    ]
    cache = Attention(
        heads=cached_heads,
        query_heads=heads,
        head_values=key_size + value_size,
        index_bytes=_block_index_bytes(keys, index),
        window=keys.required(*WINDOW_KEYS) if kind is Kind.SLIDING else None,
        chunk=keys.required("attention_chunk_size") if kind is Kind.CHUNKED else None,
    )
    return Mixer(tuple(matrices), cache, keys.size("rotary_dim") or int(key_size * _rotary_share(keys)))


def _output_gate(keys: Keys, width: int) -> list[Matrix]:
    if keys.is_on(*_GATE_KEYS) or keys.quirks.gates_attention:
        return [Matrix("q_proj", width, keys.hidden_size, Split.OUTPUTS)]  # mostly stored with the queries
    return []


def _rotary_share(keys: Keys) -> float:
    for section in (keys, keys.section("rope_parameters")):
        share = section.config.get("partial_rotary_factor")
        if isinstance(share, float) and 0 < share < 1:
            return share
    return 1.0


def _block_index_bytes(keys: Keys, index: int) -> int:
    """MiniMax-M3's indexer keeps one 16-bit key for each token."""
    sparse = keys.section("sparse_attention_config")
    return 2 * sparse.size("sparse_index_dim") if sparse.entry("sparse_attention_freq", index) else 0


def _latent(keys: Keys, kind: Kind, index: int) -> Mixer:
    is_sliding = kind is Kind.SLIDING

    def own(name: str) -> tuple[str, ...]:
        """Windowed layers may have sizes of their own."""
        return (f"swa_{name}", name) if is_sliding else (name,)

    hidden, heads = keys.hidden_size, keys.size(*own("num_attention_heads")) or keys.heads
    latent, query_rank = keys.size(*own("kv_lora_rank")), keys.size(*own("q_lora_rank"))
    plain, rotary = keys.required(*own("qk_nope_head_dim")), keys.size(*own("qk_rope_head_dim"))
    value_size = keys.required(*own("v_head_dim"))
    matrices = [
        Matrix("kv_a_proj_with_mqa", latent + rotary, hidden, Split.COPIED),
        Matrix("kv_b_proj", heads * (plain + value_size), latent, Split.OUTPUTS),
        Matrix("o_proj", hidden, heads * value_size, Split.INPUTS),
        *_output_gate(keys, heads * value_size),
    ]
    if query_rank:
        matrices.append(Matrix("q_a_proj", query_rank, hidden, Split.COPIED))
    query_name = "q_b_proj" if query_rank else "q_proj"
    matrices.append(Matrix(query_name, heads * (plain + rotary), query_rank or hidden, Split.OUTPUTS))

    index_size = 0 if is_sliding else keys.size("index_head_dim")
    has_indexer = bool(index_size) and _has_own_indexer(keys, index)
    if has_indexer:
        index_heads = keys.size("index_n_heads")
        matrices.append(Matrix("indexer.wq_b", index_heads * index_size, query_rank or hidden, Split.COPIED))
        matrices.append(Matrix("indexer.wk", index_size + index_heads, hidden, Split.COPIED, may_quantize=False))
    cache = Attention(
        heads=1,
        query_heads=heads,
        head_values=latent + rotary,
        is_latent=True,
        has_top_k=bool(index_size),
        index_bytes=index_size + _INDEX_SCALE_BYTES if has_indexer else 0,
        index_pool=keys.size("index_kpool") or 1,
        window=keys.required(*WINDOW_KEYS) if is_sliding else None,
    )
    tables = 2 if index_size and not keys.is_on("indexer_rope_interleave") else 1  # an indexer may rotate otherwise
    return Mixer(tuple(matrices), cache, 0 if keys.is_on("mla_use_nope") else tables * rotary)


def _has_own_indexer(keys: Keys, index: int) -> bool:
    """Other layers reuse the tokens that an earlier one picked."""
    if kind := keys.entry("indexer_types", index):
        return kind != "shared"
    is_draft = index >= keys.size("num_hidden_layers")
    period, first = keys.size("index_topk_freq") or 1, keys.size("index_skip_topk_offset") or 2
    return is_draft or max(index - first + 1, 0) % period == 0


def _compressed(keys: Keys, index: int) -> Mixer:
    """Its cache is a window, compressed entries and the compressors' states."""
    hidden, head_size = keys.hidden_size, keys.required("head_dim")
    width, query_rank = keys.heads * head_size, keys.required("q_lora_rank")
    groups = keys.required("o_groups")
    output_rank = groups * keys.size("o_lora_rank")
    matrices = [
        Matrix("wq_a", query_rank, hidden, Split.COPIED),
        Matrix("wq_b", width, query_rank, Split.OUTPUTS),
        Matrix("wkv", head_size, hidden, Split.COPIED),
        Matrix("wo_a", output_rank, width // groups, Split.OUTPUTS),
        Matrix("wo_b", hidden, output_rank, Split.INPUTS),
    ]
    ratio = keys.entry("compress_ratios", index) or _COMPRESS_RATIOS.get(str(keys.entry("layer_types", index)))
    if ratio and ratio not in _COMPRESS_RATIOS.values():
        raise UnknownShapeError(f"its layers are of a kind that is not known (compressed by {shown(ratio)})")
    index_size = keys.size("index_head_dim")
    if ratio == 4:  # its blocks overlap, and an indexer picks among them
        matrices.append(Matrix("indexer.wq_b", keys.size("index_n_heads") * index_size, query_rank, Split.COPIED))
    if ratio:
        compressed = 4 * (head_size + index_size) if ratio == 4 else 2 * head_size
        matrices.append(Matrix("compressor", compressed, hidden, Split.COPIED, may_quantize=False))
    cache = Attention(
        heads=1,
        query_heads=keys.heads,
        head_values=head_size,
        is_latent=True,
        has_top_k=True,
        index_bytes=index_size + _INDEX_SCALE_BYTES if ratio == 4 else 0,
        compression=ratio or 1,
        window=keys.required(*WINDOW_KEYS),
    )
    # There are two rotary tables, in float32.
    return Mixer(tuple(matrices), cache, 4 * keys.size("qk_rope_head_dim"))
