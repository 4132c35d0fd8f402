"""The ways to divide a model among some GPUs, and their order."""

from dataclasses import dataclass

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.server.change import Change
from moe_autotune.server.deployment import NODE_GPUS

MOST_GPUS = 512
RANKING = (
    f"by verdict; then those that keep TP within a node of {NODE_GPUS} GPUs; then by fewer pipeline stages, which add "
    "latency; then by the tokens of KV cache on all GPUs together"
)


@dataclass(frozen=True)
class PlannedLayout:
    flags: str  # what turns the job's own layout into this one
    plan: ServerPlan

    @property
    def kv_cache_tokens(self) -> int | None:
        """On all GPUs together. None if the server cannot start, or the cache cannot be sized."""
        tokens = self.plan.memory.kv_cache_tokens
        if tokens is None or self.plan.refusals or self.plan.budget.shortfall_bytes:
            return None
        return tokens * self.plan.job.deployment.num_caches


def layouts_of(job: Job, num_gpus: int) -> list[tuple[Job, Change]]:
    """The job in each layout whose experts divide, and the change that leads there. The most usual come first."""
    layouts = []
    for change in job.deployment.spread_over(num_gpus, job.model):
        changed = job.changed(change)
        try:
            changed.problems()
            changed.tokens()
        except InputError:
            continue
        layouts.append((changed, change))
    return sorted(layouts, key=lambda layout: _drawbacks(layout[0]))


def _drawbacks(job: Job) -> tuple[bool, int]:
    return job.deployment.dense_tp_size > NODE_GPUS, job.deployment.pipeline_parallel_size


def rank_layouts(job: Job, device: Device, num_gpus: int) -> list[PlannedLayout]:
    """Best first, as `RANKING` says."""
    layouts = [PlannedLayout(change.text, make_plan(each, device)) for each, change in layouts_of(job, num_gpus)]
    return sorted(layouts, key=_rank)


def _rank(layout: PlannedLayout) -> tuple[object, ...]:
    plan = layout.plan
    # Where a request cannot be sized, the cache's bytes still order the layouts.
    cache_bytes = plan.memory.room_bytes * plan.job.deployment.num_caches
    cache_size = layout.kv_cache_tokens or 0, cache_bytes
    verdict = list(Verdict).index(plan.verdict), bool(plan.refusals)
    return *verdict, *_drawbacks(plan.job), *(-size for size in cache_size)


def fewest_gpus(job: Job, device: Device, most: int) -> PlannedLayout | None:
    """The best layout that fits on the fewest GPUs of which `most` is a multiple, if that is fewer."""
    for num_gpus in range(1, most):
        best = rank_layouts(job, device, num_gpus)[:1] if most % num_gpus == 0 else []
        if best and best[0].plan.verdict is Verdict.FITS:
            return best[0]
    return None
