"""How SGLang divides its cache into pools, and what a request takes (`srt/mem_cache/kv_cache_configurator.py`)."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.engines.sglang.attention import cache_dtype, page_tokens
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.states import StatePool
from moe_autotune.server.body import Attention, State, count_caches
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kv_cache import Request, Usage, state_bytes, token_bytes
from moe_autotune.server.model import Model
from moe_autotune.server.rank import Rank

_LEAST_TOKENS = 4096  # with fewer, a server starts but is of no use
_TRAILING_TOKENS = 128  # a request frees its window's old tokens only so often


@dataclass(frozen=True, kw_only=True)
class _Pools:
    token_bytes: float  # with the windows' share of it, where their pool grows with the tokens'
    unpriced_bytes: int = 0  # more for each token, which it takes from outside the static share
    fixed_bytes: int = 0  # of the pools that flags size
    outside_bytes: int = 0  # of those, what it takes from outside the static share
    least_tokens: int = 0  # with which the windows' pool holds one request
    states: StatePool | None = None  # where their pool grows with the cache


def cache_bytes(rank: Rank[SglangDeployment], usage: Usage) -> int:
    deployment, body = rank.deployment, rank.model.body
    room_bytes = _room_bytes(rank, usage)
    if body.cache_gap or any(each.is_packed for each in body.attentions):
        return room_bytes
    pools = _pools(rank)
    room_bytes += pools.outside_bytes
    tokens_bytes: float = room_bytes - pools.fixed_bytes
    if pools.states:
        tokens_bytes -= pools.states.taken_bytes(tokens_bytes)
    if tokens_bytes <= 0 or not pools.token_bytes:
        return room_bytes
    tokens = tokens_bytes / pools.token_bytes
    # That flag cuts the tokens after the states have taken their part.
    cut_tokens = max(tokens - (deployment.max_total_tokens or tokens), 0)
    return room_bytes + int((tokens - cut_tokens) * pools.unpriced_bytes - cut_tokens * pools.token_bytes)


def size_request(rank: Rank[SglangDeployment], limits: Limits, usage: Usage) -> Request:
    """SGLang cuts the longest request to fit the cache, so a short one decides whether it starts."""
    deployment, pools = rank.deployment, _pools(rank)
    assert limits.length
    useful_tokens = min(limits.length, _LEAST_TOKENS, deployment.max_total_tokens or _LEAST_TOKENS)
    least_bytes = pools.token_bytes * max(useful_tokens, pools.least_tokens)
    taken_bytes = pools.token_bytes  # of the whole cache, to give the tokens one more
    if states := pools.states:
        least_bytes = max(least_bytes / (1 - states.share), states.least_cache_bytes)
        shared_bytes = max(_room_bytes(rank, usage) - pools.fixed_bytes, least_bytes)
        taken_bytes /= 1 - states.taken_bytes(shared_bytes) / shared_bytes
    return Request(
        size_bytes=int((taken_bytes + pools.unpriced_bytes) * limits.length),
        least_cache_bytes=pools.fixed_bytes + int(least_bytes),
        pool_bytes=pools.fixed_bytes,
        most_tokens=deployment.max_total_tokens,
    )


def _room_bytes(rank: Rank[SglangDeployment], usage: Usage) -> int:
    """Activations, workspaces and graphs live outside the static share, so they do not shrink the cache."""
    before_bytes = usage.free_bytes - usage.overhead.context_bytes
    return int(before_bytes * rank.deployment.memory_share(rank.model, rank.device)) - usage.weights_bytes


def _pools(rank: Rank[SglangDeployment]) -> _Pools:
    deployment, model, device = rank.deployment, rank.model, rank.device
    deployment = replace(deployment, kv_cache_dtype=cache_dtype(deployment, model, device))
    full_bytes = window_bytes = slot_bytes = window = 0
    for cache, times in count_caches(rank.stage.layers).items():
        if isinstance(cache, State):
            slot_bytes += times * state_bytes(cache, deployment, model, is_float32=True)
        elif (cache.window or cache.chunk) and not deployment.disable_hybrid_swa_memory:
            window_bytes += times * token_bytes(cache, deployment, model, device)
            window = max(window, cache.window or cache.chunk or 0)
        else:
            full_bytes += times * token_bytes(_as_stored(cache, deployment, model), deployment, model, device)

    unpriced_bytes = _unpriced_bytes(deployment, model, device) if rank.stage.is_last else 0
    pools = _Pools(token_bytes=(full_bytes or window_bytes) - unpriced_bytes, unpriced_bytes=unpriced_bytes)
    if full_bytes and window_bytes:
        pools = _with_windows(pools, deployment, window_bytes, window + page_tokens(deployment, model, device), device)
    if not slot_bytes:
        return pools
    states = StatePool(deployment, model, device, slot_bytes)
    return replace(
        pools,
        fixed_bytes=pools.fixed_bytes + states.fixed_bytes + states.arrivals_bytes,
        outside_bytes=0 if deployment.rules.has("arrivals_in_share") else states.arrivals_bytes,
        states=None if states.given_slots else states,
    )


def _unpriced_bytes(deployment: SglangDeployment, model: Model, device: Device) -> int:
    """It prices a draft's layers by `num_nextn_predict_layers`, which Qwen's configs call otherwise."""
    if not (deployment.loads_draft_layers and model.architecture.startswith("Qwen")):
        return 0
    caches = [cache for layer in model.body.draft_layers for cache in layer.caches if isinstance(cache, Attention)]
    return sum(token_bytes(cache, deployment, model, device) for cache in caches)


def _as_stored(cache: Attention, deployment: SglangDeployment, model: Model) -> Attention:
    """Older releases keep an indexer's key in every layer, though some layers have no indexer."""
    if deployment.rules.has("shared_indexer_caches"):
        return cache
    return replace(cache, index_bytes=max(each.index_bytes for each in model.body.attentions | {cache}))


def _with_windows(
    pools: _Pools, deployment: SglangDeployment, window_bytes: int, span_tokens: int, device: Device
) -> _Pools:
    requests, chunk_tokens = deployment.running_requests, deployment.chunk_tokens(device) // deployment.seqs_ranks
    only_decodes = deployment.disaggregation_mode == "decode"
    is_bounded = requests and not deployment.has_radix_cache and (only_decodes or chunk_tokens > 0)
    if is_bounded and deployment.rules.has("fixed_window_pool"):
        in_flight_tokens = deployment.arriving_requests * span_tokens if only_decodes else 2 * chunk_tokens
        tokens = requests * (span_tokens + _TRAILING_TOKENS) + in_flight_tokens
        return replace(pools, fixed_bytes=window_bytes * min(tokens, deployment.max_total_tokens or tokens))
    ratio = deployment.swa_full_tokens_ratio
    return replace(pools, token_bytes=pools.token_bytes + ratio * window_bytes, least_tokens=int(span_tokens / ratio))
