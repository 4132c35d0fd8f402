"""How vLLM sizes its KV cache (its `v1/worker/extensible_kv_cache.py`), and what a request takes of it."""

from moe_autotune.core.units import GIB, ceil_div
from moe_autotune.engines.vllm.blocks import Planner
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.server.body import State
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kv_cache import Request, Usage
from moe_autotune.server.rank import Rank

_LEAST_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75  # what the extensible cache keeps free: the second, of a step's peak


def cache_bytes(rank: Rank, usage: Usage) -> int:
    """What is left for the cache. It may be negative."""
    deployment, model = rank.deployment, rank.model
    assert isinstance(deployment, VllmDeployment)
    if deployment.kv_cache_memory_bytes:  # the utilisation then limits nothing
        return usage.free_bytes - usage.resident_bytes - usage.tuner_bytes - usage.peak_bytes
    # vLLM counts against its share only what it takes once CUDA and NCCL are up.
    share = deployment.memory_share(model, usage.device)
    allowed_bytes = int(usage.device.memory_bytes * share) + usage.overhead.context_bytes
    if not deployment.has_extensible_cache:
        return allowed_bytes - usage.resident_bytes - usage.profiled_bytes
    margin_bytes = max(_LEAST_MARGIN_BYTES, int(_MARGIN_SHARE * usage.peak_bytes))
    allowed_bytes = min(allowed_bytes, usage.free_bytes - margin_bytes)
    return allowed_bytes - usage.resident_bytes - usage.tuner_bytes - max(usage.peak_bytes, growth_bytes(usage))


def growth_bytes(usage: Usage) -> int:
    """What the allocator takes from the GPU for one real step. It keeps the segments that the step has freed."""
    call_bytes, logit_bytes = usage.step_call_bytes, usage.overhead.logit_bytes
    # The logits can reuse the call's segments only if those are much larger.
    large_bytes = max(call_bytes, min(call_bytes, logit_bytes) + logit_bytes)
    return usage.overhead.step_bytes + large_bytes


def size_request(rank: Rank, limits: Limits, usage: Usage) -> Request:
    """For one request of the full length, whatever the cache's size."""
    deployment, layers = rank.deployment, rank.stage.layers
    assert isinstance(deployment, VllmDeployment)
    pool = Planner(deployment, rank.model, rank.device, layers, limits).pool()
    blocks = sum(group.blocks for group in pool.groups)
    return Request(
        size_bytes=blocks * pool.block_bytes,
        least_cache_bytes=(blocks + 1) * pool.block_bytes,  # one block is never given out
        block_bytes=pool.block_bytes,
        has_states=any(isinstance(cache, State) for layer in set(layers) for cache in layer.caches),
    )


def block_table_bytes(rank: Rank) -> int:
    """Each group lists the blocks of every sequence at the full length, once as stored and once for the step."""
    deployment, limits = rank.deployment, rank.limits
    assert isinstance(deployment, VllmDeployment)
    if rank.model.body.cache_gap or not limits.length:
        return 0
    pool = Planner(deployment, rank.model, rank.device, rank.stage.layers, limits).pool()
    return 2 * 4 * limits.seqs * sum(ceil_div(limits.length, group.block_tokens) for group in pool.groups)
