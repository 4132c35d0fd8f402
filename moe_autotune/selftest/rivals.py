"""Our kernels and their rivals, each checked and timed on a `Meter` with the same weights and routings."""

import statistics
from collections.abc import Sequence

from moe_autotune.backends import make_space
from moe_autotune.backends.space import Space
from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.device import Device
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Problem
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.routing import Routing
from moe_autotune.selftest.grouped_mm import GroupedMmSpace

RIVALS = ("vllm_triton", "flashinfer_cutlass", GroupedMmSpace.name)


def timed_space(name: str, problem: Problem, device: Device) -> Space:
    """Of a backend, or of `grouped_mm`."""
    return GroupedMmSpace(problem, device) if name == GroupedMmSpace.name else make_space(name, problem, device)


def time_sizes(
    space: Space, sizes: Sequence[int], device: str, cache: TacticCache | None = None, routing: Routing | None = None
) -> dict[int, float]:
    """The median microseconds at each size: of the cache's winners, or else as it ships. Raises `WrongResultError`."""
    meter = Meter(Workload(space, max(sizes), routing or Routing(), seed=0), device)
    latencies_us = {}
    for tokens in sizes:
        tactic = meter.candidates(tokens).default
        if cache:
            tactic = cache.tactics(space.name)[bucket_index(cache.backends[space.name].buckets, tokens)]
        if reason := space.rejects(tactic, tokens):
            raise UnavailableError(f"{space.name} cannot run {tokens:,} tokens: {reason}")
        latencies_us[tokens] = statistics.median(meter.screen(tactic, tokens, best_us=None))
    return latencies_us
