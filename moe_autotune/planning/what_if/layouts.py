"""The ways to divide a model among some GPUs, and their order."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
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

    @property
    def rank(self) -> tuple[object, ...]:
        """The lower, the better, as `RANKING` says."""
        plan = self.plan
        verdict = list(Verdict).index(plan.verdict), not plan.is_sure, bool(plan.refusals)
        # Where a request cannot be sized, the cache's bytes still order the layouts.
        cache_bytes = plan.memory.room_bytes * self.num_caches
        return *verdict, *_drawbacks(plan.job), -(self.kv_cache_tokens or 0), -cache_bytes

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
    """Best first, but with those that hold `concurrency` requests ahead of the rest."""
    layouts = [PlannedLayout(change.text, plan_with_log(each, device)) for each, change in layouts_of(job, num_gpus)]
    return sorted(layouts, key=lambda layout: (not layout.holds(concurrency), layout.rank))
