"""What one kind of GPU offers a model: the answer that `layouts` gives for each --gpu."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.what_if.layouts import (
    SERVER_SIZES,
    PlannedLayout,
    fewer_gpus,
    fewest_gpus,
    is_sure,
    rank_layouts,
)


@dataclass(frozen=True, kw_only=True)
class Sizing:
    layouts: list[PlannedLayout]  # at least one, best first, all on as many GPUs
    concurrency: int | None  # the requests of the full length that were asked for
    is_searched: bool  # whether the count of GPUs is the fewest that we found, and not the user's
    fewer: PlannedLayout | None = None  # a server on a fraction of the user's count

    @property
    def best(self) -> PlannedLayout:
        return self.layouts[0]

    @property
    def is_enough(self) -> bool:
        plan = self.best.plan
        starts = is_sure(plan) if self.is_searched else plan.verdict is not Verdict.DOES_NOT_FIT
        return starts and self.best.holds(self.concurrency)


def size_for(job: Job, device: Device, num_gpus: int | None, concurrency: int | None) -> Sizing:
    """The layouts of `num_gpus`, or else of the fewest that will do."""
    job = replace(job, gpu=device)
    if num_gpus is None:
        layouts = fewest_gpus(job, device, concurrency) or _nearest_misses(job, device, concurrency)
        sizing = Sizing(layouts=layouts, concurrency=concurrency, is_searched=True)
    elif layouts := rank_layouts(job, device, num_gpus, concurrency):
        fewer = None if concurrency else fewer_gpus(job, device, num_gpus)
        sizing = Sizing(layouts=layouts, concurrency=concurrency, is_searched=False, fewer=fewer)
    else:
        raise InputError(f"No layout divides these experts among {num_gpus} GPUs. Give another --num-gpus.")
    if concurrency:
        _require_sized(sizing.best)
    return sizing


def _nearest_misses(job: Job, device: Device, concurrency: int | None) -> list[PlannedLayout]:
    """The layouts of the largest server, whose reasons show what more GPUs do not mend."""
    ranked = (rank_layouts(job, device, size, concurrency) for size in reversed(SERVER_SIZES))
    return next(filter(None, ranked))


def _require_sized(layout: PlannedLayout) -> None:
    memory = layout.plan.memory
    gap = memory.cache_gap if memory.stage.is_sized else layout.plan.job.model.body.weights_gap
    if gap:
        raise InputError(f"The requests that fit cannot be counted, because {gap}. Leave out --concurrency.")
