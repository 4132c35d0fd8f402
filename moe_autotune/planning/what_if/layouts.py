"""The ways to divide a model among some GPUs, their order, and the fewest GPUs that will do."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import ceil_div
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.logged.plan import plan_with_log
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.server.change import Change
from moe_autotune.server.deployment import NODE_GPUS

MOST_GPUS = 512
SERVER_SIZES = (1, 2, 4, 8, 16, 32, 64)  # the counts of GPUs that are tried where the user gives none
MOST_STAGES = 2  # a deeper pipeline is advised only to span nodes, since each stage adds latency
RANKING = (
    f"by verdict; then those that keep TP within a node of {NODE_GPUS} GPUs; then by fewer pipeline stages, which add "
    "latency; then by the tokens of KV cache on all GPUs together"
)


@dataclass(frozen=True)
class PlannedLayout:
    """One server's layout, and how many such servers run side by side. Its figures are of them all."""

    flags: str  # what turns the job's own layout into this one
    plan: ServerPlan
    num_servers: int = 1

    @property
    def num_gpus(self) -> int:
        return self.num_servers * self.plan.job.deployment.num_gpus

    @property
    def num_caches(self) -> int:
        return self.num_servers * self.plan.job.deployment.num_caches

    @property
    def kv_cache_tokens(self) -> int | None:
        """None if the server cannot start, or the cache cannot be sized."""
        tokens = self.plan.memory.kv_cache_tokens
        if tokens is None or self.plan.refusals or self.plan.budget.shortfall_bytes:
            return None
        return tokens * self.num_caches

    @property
    def concurrency(self) -> int | None:
        """How many requests of the full length run at once: what the caches hold, and the schedulers admit."""
        memory = self.plan.memory
        if self.kv_cache_tokens is None or memory.concurrency is None:
            return None
        return min(int(memory.concurrency), memory.limits.seqs) * self.num_caches

    def holds(self, concurrency: int | None) -> bool:
        return (self.concurrency or 0) >= (concurrency or 0)


def layouts_of(job: Job, num_gpus: int) -> list[tuple[Job, Change]]:
    """The job in each layout whose experts divide, and the change that leads there. The most usual come first."""
    layouts = []
    job = replace(job, launch=job.launch and replace(job.launch, gpus=None))  # it gets as many as the layout needs
    for change in job.deployment.spread_over(num_gpus, job.model):
        try:
            changed = job.changed(change)
            changed.problems()
            changed.tokens()
        except InputError:
            continue
        layouts.append((changed, change))
    return sorted(layouts, key=lambda layout: _drawbacks(layout[0]))


def _drawbacks(job: Job) -> tuple[bool, int]:
    return job.deployment.dense_tp_size > NODE_GPUS, job.deployment.pipeline_parallel_size


def rank_layouts(job: Job, device: Device, num_gpus: int, concurrency: int | None = None) -> list[PlannedLayout]:
    """Best first, as `RANKING` says, but with those that hold `concurrency` requests ahead of the rest."""
    layouts = [PlannedLayout(change.text, plan_with_log(each, device)) for each, change in layouts_of(job, num_gpus)]
    return sorted(layouts, key=lambda layout: (not layout.holds(concurrency), _rank(layout)))


def _rank(layout: PlannedLayout) -> tuple[object, ...]:
    plan = layout.plan
    # Where a request cannot be sized, the cache's bytes still order the layouts.
    cache_bytes = plan.memory.room_bytes * layout.num_caches
    cache_size = layout.kv_cache_tokens or 0, cache_bytes
    verdict = list(Verdict).index(plan.verdict), not is_sure(plan), bool(plan.refusals)
    return *verdict, *_drawbacks(plan.job), *(-size for size in cache_size)


def is_sure(plan: ServerPlan) -> bool:
    """Whether it fits, as far as it can be sized. No change of ours closes a gap, such as LoRA's adapters."""
    return all(reason.is_gap for reason in plan.reasons)


def fewer_gpus(job: Job, device: Device, most: int) -> PlannedLayout | None:
    """The best layout that fits on the fewest GPUs of which `most` is a multiple, if that is fewer."""
    for num_gpus in range(1, most):
        best = rank_layouts(job, device, num_gpus)[:1] if most % num_gpus == 0 else []
        if best and best[0].plan.verdict is Verdict.FITS:
            return best[0]
    return None


def fewest_gpus(job: Job, device: Device, concurrency: int | None) -> list[PlannedLayout]:
    """The ways to hold that many requests on the fewest GPUs, best first. Empty if no server is sure to start."""
    found: list[PlannedLayout] = []
    for size in SERVER_SIZES:
        if any(layout.num_gpus < size for layout in found):
            break
        most_stages = max(MOST_STAGES, size // NODE_GPUS)
        for layout in rank_layouts(job, device, size):
            is_shallow = layout.plan.job.deployment.pipeline_parallel_size <= most_stages
            if is_shallow and is_sure(layout.plan) and (enough := _repeated(layout, concurrency)):
                found.append(enough)
    fewest = min((layout.num_gpus for layout in found), default=0)
    return sorted((layout for layout in found if layout.num_gpus == fewest), key=_rank)


def _repeated(layout: PlannedLayout, concurrency: int | None) -> PlannedLayout | None:
    """As many such servers as hold those requests, if one holds any."""
    if concurrency is None:
        return layout
    if not layout.concurrency:
        return None
    return replace(layout, num_servers=ceil_div(concurrency, layout.concurrency))
