"""What vLLM allocates once through torch, other than weights, MoE workspace and KV cache."""

from moe_autotune.core.device import Family
from moe_autotune.core.units import MIB, ceil_div, round_up
from moe_autotune.engines.vllm.deployment import VllmRank
from moe_autotune.engines.vllm.step import PADDED_HEADS, context_tokens
from moe_autotune.server.body import Attention
from moe_autotune.server.kv_cache import has_fp8_cache

_SMALL_BYTES = 96 * MIB  # cuBLAS's workspace on each stream, and the batch's inputs
_FLASHINFER_BYTES, _LATENT_KERNEL_BYTES = 394 * MIB, 128 * MIB
_FLASHINFER_BYTES_PER_QUERY_VALUE = 16
_LONG_TOKENS = 256 * 1024
_INDEX_KEYS_PER_CONTEXT = 8  # as many of the indexer's keys as fit in the room of one 16-bit latent
_LEAST_HEADS_TO_UNPACK = 32  # with fewer, FlashMLA's sparse prefill reads an FP8 cache as it is
_GATHERED_PROMPTS = 4  # DeepSeek-V4's prefill takes this many at a time
_WHOLLY_READ_COMPRESSION = 128  # such layers list every entry for each token


def buffer_bytes(rank: VllmRank) -> int:
    """Outside the workspace."""
    attention_bytes = max((_attention_bytes(rank, each) for each in rank.model.body.attentions), default=0)
    return _SMALL_BYTES + _penalty_bytes(rank) + attention_bytes


def attention_workspace_bytes(rank: VllmRank) -> int:
    """What sparse attention asks of the one workspace that it shares with the MoE layers."""
    gathered = (_gathered_bytes(rank, each) for each in rank.model.body.attentions if each.has_top_k)
    return max(early_workspace_bytes(rank), *gathered, 0)


def early_buffer_bytes(rank: VllmRank) -> int:
    """Of latent attention's kernels on Blackwell. They are taken while the model is built, and logged as weights."""
    latents = [each for each in rank.model.body.attentions if each.is_latent and not each.compression]
    if not latents or rank.device.family is not Family.BLACKWELL:
        return 0
    return _LATENT_KERNEL_BYTES + _FLASHINFER_BYTES * any(each.has_top_k for each in latents)


def early_workspace_bytes(rank: VllmRank) -> int:
    """FlashMLA's part of the workspace, which is logged as weights too."""
    cache = next((each for each in rank.model.body.attentions if each.has_top_k and not each.compression), None)
    if cache is None or rank.device.family is not Family.HOPPER or not has_fp8_cache(rank.deployment, rank.model):
        return 0
    heads, tokens = rank.query_heads(cache), rank.limits.batch_tokens
    rows = tokens * heads
    if heads >= _LEAST_HEADS_TO_UNPACK:  # the contexts in 16 bits, and the queries and output, padded and not
        rows += _gathered_contexts(rank) * (rank.limits.length or 0)
        rows += tokens * (heads + 2 * round_up(heads, PADDED_HEADS))
    return rows * cache.head_values * rank.model.dtype_bytes


def _penalty_bytes(rank: VllmRank) -> int:
    """For each sequence and each word of the vocabulary: how often it was sampled, and whether the prompt has it."""
    words = rank.limits.seqs * rank.model.body.vocab_size
    return 4 * words + words // 8 if rank.stage.is_last else 0


def _attention_bytes(rank: VllmRank, cache: Attention) -> int:
    limits, device = rank.limits, rank.device
    if cache.compression == _WHOLLY_READ_COMPRESSION:
        return 2 * 4 * limits.batch_tokens * ceil_div(limits.length or 0, cache.compression)
    if cache.is_latent:
        kernel_bytes = _LATENT_KERNEL_BYTES if device.has_fp4 else 0
        return context_tokens(rank) * cache.head_values * rank.model.dtype_bytes + kernel_bytes
    if not _runs_flashinfer(rank):
        return 0
    width = rank.query_heads(cache) * cache.head_values // 2
    prefill_bytes = limits.batch_tokens * width * _FLASHINFER_BYTES_PER_QUERY_VALUE
    trtllm_bytes = _FLASHINFER_BYTES if device.has_fp4 else 0  # for decoding
    return max(_FLASHINFER_BYTES, prefill_bytes if rank.deployment.release.rules >= (0, 26) else 0) + trtllm_bytes


def _runs_flashinfer(rank: VllmRank) -> bool:
    """For attention that is not latent. FlashAttention comes first except on Blackwell, but has FP8 on Hopper only."""
    if named := rank.deployment.attention_backend:
        return "flashinfer" in named.lower()
    family = rank.device.family
    return family is Family.BLACKWELL or (family is not Family.HOPPER and has_fp8_cache(rank.deployment, rank.model))


def _gathered_contexts(rank: VllmRank) -> int:
    is_long = (rank.limits.length or 0) > _LONG_TOKENS and rank.deployment.release.rules >= (0, 32)
    return 2 if is_long else 5


def _gathered_bytes(rank: VllmRank, cache: Attention) -> int:
    """A prefill gathers the indexer's keys for several whole contexts. DeepSeek-V4's gathers its entries too."""
    limits = rank.limits
    entries = (limits.length or 0) // max(cache.compression, cache.index_pool)
    index_bytes = _gathered_contexts(rank) * _INDEX_KEYS_PER_CONTEXT * entries * cache.index_bytes
    if cache.compression <= 1:
        return index_bytes
    rows = _GATHERED_PROMPTS * (entries + (cache.window or 0) + limits.batch_tokens)
    return max(index_bytes, rows * cache.head_values * rank.model.dtype_bytes)
