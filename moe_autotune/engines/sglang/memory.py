"""How SGLang sizes its KV cache, and what a request takes of it (its `srt/mem_cache/kv_cache_configurator.py`)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from moe_autotune.core.device import Device
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.server.body import Attention, ModelLayer
from moe_autotune.server.deployment import Deployment, Limits
from moe_autotune.server.kv_cache import Request, Usage, state_bytes, token_bytes
from moe_autotune.server.model import Model

_STATE_RATIO = 0.9  # the default of --mamba-full-memory-ratio: the states' pool, over the tokens'
_LEAST_TOKENS = 4096  # with fewer, a server starts but is of no use
_STATES_PER_REQUEST = 5  # with the prefix cache's copies, at most; it refuses a pool that holds no request


def cache_bytes(deployment: Deployment, model: Model, usage: Usage) -> int:
    """Activations, workspaces and graphs live outside the static share, so they do not shrink the cache."""
    before_bytes = usage.free_bytes - usage.overhead.context_bytes
    return int(before_bytes * deployment.memory_share(model, usage.device)) - usage.weights_bytes


def size_request(
    deployment: Deployment, model: Model, device: Device, layers: Sequence[ModelLayer], limits: Limits
) -> Request:
    """An upper bound where layers have windows: SGLang gives some families a smaller pool for those."""
    assert limits.length and isinstance(deployment, SglangDeployment)
    is_sparse = any(each.has_top_k for each in model.body.attentions) and not model.body.has_attention_sinks
    if is_sparse and device.has_fp4 and deployment.kv_cache_dtype == "auto":
        deployment = replace(deployment, kv_cache_dtype="fp8_e4m3")
    rate_bytes = states_bytes = 0
    for layer, times in Counter(layers).items():
        for cache in layer.caches:
            if isinstance(cache, Attention):
                rate_bytes += times * token_bytes(cache, deployment, model, device)
            else:
                states_bytes += times * state_bytes(cache, deployment, model, is_float32=True)
    if states_bytes and deployment.max_mamba_cache_size:
        pool_bytes = states_bytes * (deployment.max_mamba_cache_size // deployment.seqs_ranks)
        least_bytes = pool_bytes + rate_bytes * min(limits.length, _LEAST_TOKENS)
        return Request(size_bytes=rate_bytes * limits.length, least_cache_bytes=least_bytes, pool_bytes=pool_bytes)
    share = 1 + _STATE_RATIO if states_bytes else 1  # the cache that it takes to give tokens one byte
    # SGLang cuts the longest request to fit the cache.
    for_states_bytes = int(_STATES_PER_REQUEST * states_bytes / _STATE_RATIO)
    least_bytes = max(rate_bytes * min(limits.length, _LEAST_TOKENS), for_states_bytes)
    return Request(size_bytes=int(share * rate_bytes * limits.length), least_cache_bytes=int(share * least_bytes))
