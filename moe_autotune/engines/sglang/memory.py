"""How SGLang divides its cache into pools, and what a request takes (`srt/mem_cache/kv_cache_configurator.py`)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.engines.sglang.attention import cache_dtype, page_tokens
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.server.body import Attention, ModelLayer, State
from moe_autotune.server.deployment import Deployment, Limits
from moe_autotune.server.kv_cache import Request, Usage, state_bytes, token_bytes
from moe_autotune.server.model import Model

_LEAST_TOKENS = 4096  # with fewer, a server starts but is of no use
_SLOTS_WITH_PREFIX_CACHE = 5  # of state for each request, at most; it refuses a pool that holds no request
_USUAL_DRAFT_TOKENS = 4
_TRAILING_TOKENS = 128  # a request frees its window's old tokens only so often


@dataclass(frozen=True, kw_only=True)
class _Pools:
    token_bytes: float  # with the windows' share of it, where their pool grows with the tokens'
    fixed_bytes: int  # of the pools that flags size
    state_ratio: float  # the states' pool over the tokens', where it grows with them
    least_tokens: int  # with which the pools that grow hold one request


def cache_bytes(deployment: Deployment, model: Model, usage: Usage) -> int:
    """Activations, workspaces and graphs live outside the static share, so they do not shrink the cache."""
    assert isinstance(deployment, SglangDeployment)
    before_bytes = usage.free_bytes - usage.overhead.context_bytes
    room_bytes = int(before_bytes * deployment.memory_share(model, usage.device)) - usage.weights_bytes
    is_unsized = model.body.cache_gap or any(each.is_packed for each in model.body.attentions)
    if is_unsized or not deployment.max_total_tokens:
        return room_bytes
    # That flag cuts the tokens after the states have taken their part.
    layers = model.body.layers + (model.body.draft_layers if deployment.loads_draft_layers else ())
    pools = _pools(deployment, model, usage.device, layers)
    states_bytes = room_bytes * pools.state_ratio / (1 + pools.state_ratio)
    return min(room_bytes, int(states_bytes + pools.fixed_bytes + pools.token_bytes * deployment.max_total_tokens))


def size_request(
    deployment: Deployment, model: Model, device: Device, layers: Sequence[ModelLayer], limits: Limits
) -> Request:
    """SGLang cuts the longest request to fit the cache, so a short one decides whether it starts."""
    assert limits.length and isinstance(deployment, SglangDeployment)
    pools = _pools(deployment, model, device, layers)
    taken_bytes = pools.token_bytes * (1 + pools.state_ratio)  # of the whole cache, to give the tokens one more
    useful_tokens = min(limits.length, _LEAST_TOKENS, deployment.max_total_tokens or _LEAST_TOKENS)
    return Request(
        size_bytes=int(taken_bytes * limits.length),
        least_cache_bytes=pools.fixed_bytes + int(taken_bytes * max(useful_tokens, pools.least_tokens)),
        pool_bytes=pools.fixed_bytes,
        most_tokens=deployment.max_total_tokens,
    )


def _pools(deployment: SglangDeployment, model: Model, device: Device, layers: Sequence[ModelLayer]) -> _Pools:
    deployment = replace(deployment, kv_cache_dtype=cache_dtype(deployment, model, device))
    full_bytes = window_bytes = slot_bytes = window = 0
    for cache, times in Counter(cache for layer in layers for cache in layer.caches).items():
        if isinstance(cache, State):
            slot_bytes += times * state_bytes(cache, deployment, model, is_float32=True)
        elif (cache.window or cache.chunk) and not deployment.disable_hybrid_swa_memory:
            window_bytes += times * token_bytes(cache, deployment, model, device)
            window = max(window, cache.window or cache.chunk or 0)
        else:
            full_bytes += times * token_bytes(_as_stored(cache, deployment, model), deployment, model, device)

    pools = _Pools(token_bytes=full_bytes or window_bytes, fixed_bytes=0, state_ratio=0, least_tokens=0)
    if full_bytes and window_bytes:
        pools = _with_windows(pools, deployment, window_bytes, window + page_tokens(deployment, model, device), device)
    return _with_states(pools, deployment, model, slot_bytes) if slot_bytes else pools


def _as_stored(cache: Attention, deployment: SglangDeployment, model: Model) -> Attention:
    """Older releases keep an indexer's key in every layer, though some layers have no indexer."""
    if deployment.rules.has("shared_indexer_caches"):
        return cache
    return replace(cache, index_bytes=max(each.index_bytes for each in model.body.attentions | {cache}))


def _with_windows(
    pools: _Pools, deployment: SglangDeployment, window_bytes: int, span_tokens: int, device: Device
) -> _Pools:
    requests, chunk_tokens = deployment.running_requests, deployment.chunk_tokens(device) // deployment.seqs_ranks
    if requests and deployment.disable_radix_cache and chunk_tokens > 0 and deployment.rules.has("fixed_window_pool"):
        tokens = requests * (span_tokens + _TRAILING_TOKENS) + 2 * chunk_tokens  # two chunks are in flight
        return replace(pools, fixed_bytes=window_bytes * min(tokens, deployment.max_total_tokens or tokens))
    ratio = deployment.swa_full_tokens_ratio
    return replace(pools, token_bytes=pools.token_bytes + ratio * window_bytes, least_tokens=int(span_tokens / ratio))


def _with_states(pools: _Pools, deployment: SglangDeployment, model: Model, slot_bytes: int) -> _Pools:
    if deployment.max_mamba_cache_size:
        slots = deployment.max_mamba_cache_size // deployment.seqs_ranks
    else:
        slots = deployment.running_requests if deployment.disable_radix_cache else 0
    if slots:
        slots += 1 + _draft_slots(deployment, model, slots)  # one is padding
        return replace(pools, fixed_bytes=pools.fixed_bytes + slots * slot_bytes)
    ratio = deployment.mamba_full_memory_ratio
    least_slots = 1 + (1 if deployment.disable_radix_cache else _SLOTS_WITH_PREFIX_CACHE)
    least_tokens = int(least_slots * slot_bytes / ratio / max(pools.token_bytes, 1))
    return replace(pools, state_ratio=ratio, least_tokens=max(pools.least_tokens, least_tokens))


def _draft_slots(deployment: SglangDeployment, model: Model, slots: int) -> int:
    """To verify a draft, each running request keeps a state for each of its tokens."""
    is_compact = deployment.rules.has("compact_draft_states") and model.architecture.startswith("Qwen")
    if deployment.speculative_method is None or is_compact:
        return 0
    room_requests = slots if deployment.disable_radix_cache else slots // _SLOTS_WITH_PREFIX_CACHE
    requests = min(deployment.running_requests, room_requests)
    return (requests + 1) * (deployment.speculative_num_draft_tokens or _USUAL_DRAFT_TOKENS)
