"""How vLLM sizes its KV cache, and what a request takes of it (its `v1/core/kv_cache_planning.py`)."""

from collections import Counter
from collections.abc import Sequence

from moe_autotune.core.device import Device
from moe_autotune.core.units import GIB, ceil_div, round_up
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.server.body import Attention, ModelLayer, State
from moe_autotune.server.deployment import Deployment, Limits
from moe_autotune.server.kv_cache import Request, Usage, state_bytes, token_bytes
from moe_autotune.server.model import Model

_BLOCK_TOKENS = 64
_LATENT_HYBRID_TOKENS = 128  # the step by which blocks grow beside latent attention
_LEAST_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75  # what the extensible cache keeps free: the second, of a step's peak


def cache_bytes(deployment: Deployment, model: Model, usage: Usage) -> int:
    """What is left for the cache. It may be negative."""
    assert isinstance(deployment, VllmDeployment)
    share = deployment.memory_share(model, usage.device)
    allowed_bytes = min(int(usage.device.memory_bytes * share), usage.free_bytes)
    if deployment.kv_cache_memory_bytes:  # the utilisation then limits nothing
        return usage.free_bytes - usage.resident_bytes - usage.tuner_bytes - usage.peak_bytes
    if not deployment.has_extensible_cache:
        return allowed_bytes - usage.resident_bytes - usage.peak_bytes
    margin_bytes = max(_LEAST_MARGIN_BYTES, int(_MARGIN_SHARE * usage.peak_bytes))
    allowed_bytes = min(allowed_bytes, usage.free_bytes - margin_bytes)
    return allowed_bytes - usage.resident_bytes - usage.tuner_bytes - usage.peak_bytes


def size_request(
    deployment: Deployment, model: Model, device: Device, layers: Sequence[ModelLayer], limits: Limits
) -> Request:
    """For one request of the full length. Kinds of layer form groups, which draw equal blocks from one pool."""
    assert isinstance(deployment, VllmDeployment) and limits.length
    caches = Counter(cache for layer, times in Counter(layers).items() for cache in layer.caches * times)
    attentions = {cache: count for cache, count in caches.items() if isinstance(cache, Attention)}
    states = {cache: count for cache, count in caches.items() if isinstance(cache, State)}
    rates = {cache: token_bytes(cache, deployment, model, device) for cache in attentions}
    block_tokens = deployment.block_size or _BLOCK_TOKENS

    is_mixed = len({(cache.window, cache.chunk) for cache in attentions}) > 1
    if not states and (not is_mixed or deployment.disable_hybrid_kv_cache_manager):
        # All layers share one table of blocks. Without the hybrid manager, windows save nothing.
        block_bytes = block_tokens * sum(rates[cache] * count for cache, count in attentions.items())
        kind = Attention(heads=1, head_values=0) if is_mixed or not attentions else next(iter(attentions))
        return _request(_attention_blocks(kind, block_tokens, deployment, limits), block_bytes, has_states=False)

    largest_rate = max(rates.values(), default=1)
    page_bytes = block_tokens * largest_rate
    if states:  # blocks grow until one layer's page holds a state
        step = max(block_tokens, _LATENT_HYBRID_TOKENS if any(cache.is_latent for cache in rates) else 0)
        sizes = [state_bytes(state, deployment, model, is_float32=state.is_float32) for state in states]
        page_bytes = round_up(max(sizes), step * largest_rate)

    group_size = _group_size(list(caches.values()))
    state_blocks = (3 if deployment.enable_prefix_caching else 1) + deployment.num_speculative_tokens
    blocks = sum(ceil_div(count, group_size) * state_blocks for count in states.values())
    for cache, count in attentions.items():
        # A smaller page holds more tokens if it divides the largest, and is padded otherwise.
        rate = largest_rate if largest_rate % rates[cache] else rates[cache]
        blocks += ceil_div(count, group_size) * _attention_blocks(cache, page_bytes // rate, deployment, limits)
    return _request(blocks, page_bytes * group_size, has_states=bool(states))


def _group_size(counts: list[int]) -> int:
    """Layers in a group: the smallest kind's count, or the largest's where that pads less."""
    return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)


def _attention_blocks(cache: Attention, block_tokens: int, deployment: VllmDeployment, limits: Limits) -> int:
    assert limits.length
    in_flight = (deployment.pipeline_parallel_size + 1) * limits.batch_tokens
    if cache.window:
        return ceil_div(min(cache.window - 1 + in_flight, limits.length), block_tokens) + 1
    if cache.chunk:
        return ceil_div(min(cache.chunk + in_flight, limits.length), block_tokens)
    return ceil_div(limits.length, block_tokens * deployment.decode_context_parallel_size)


def _request(blocks: int, block_bytes: int, *, has_states: bool) -> Request:
    return Request(
        size_bytes=blocks * block_bytes,
        least_cache_bytes=(blocks + 1) * block_bytes,  # one block is never given out
        block_bytes=block_bytes,
        has_states=has_states,
    )
