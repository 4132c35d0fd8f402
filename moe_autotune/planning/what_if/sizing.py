"""What one kind of GPU offers a model: the answer that `layouts` gives for each --gpu."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import ceil_div
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.what_if.layouts import MOST_STAGES, SERVER_SIZES, PlannedLayout, rank_layouts
from moe_autotune.server.deployment import NODE_GPUS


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
        starts = plan.is_sure if self.is_searched else plan.verdict is not Verdict.DOES_NOT_FIT
        return starts and self.best.holds(self.concurrency)


def size_for(job: Job, device: Device, num_gpus: int | None, concurrency: int | None) -> Sizing:
    """The layouts of `num_gpus`, or else of the fewest that will do."""
    job = replace(job, gpu=device)
    if num_gpus is None:
        layouts = _fewest_gpus(job, device, concurrency) or _nearest_misses(job, device, concurrency)
        sizing = Sizing(layouts=layouts, concurrency=concurrency, is_searched=True)
    elif layouts := rank_layouts(job, device, num_gpus, concurrency):
        fewer = None if concurrency else _fewer_gpus(job, device, num_gpus)
        sizing = Sizing(layouts=layouts, concurrency=concurrency, is_searched=False, fewer=fewer)
    else:
        raise InputError(f"No layout divides these experts among {num_gpus} GPUs. Give another --num-gpus.")
    if concurrency:
        _require_sized(sizing.best)
    return sizing


def _fewer_gpus(job: Job, device: Device, most: int) -> PlannedLayout | None:
    """The best layout that fits on the fewest GPUs of which `most` is a multiple, if that is fewer."""
    for num_gpus in range(1, most):
        best = rank_layouts(job, device, num_gpus)[:1] if most % num_gpus == 0 else []
        if best and best[0].plan.verdict is Verdict.FITS:
            return best[0]
    return None


def _fewest_gpus(job: Job, device: Device, concurrency: int | None) -> list[PlannedLayout]:
    """The ways to hold that many requests on the fewest GPUs, best first. Empty if no server is sure to start."""
    found: list[PlannedLayout] = []
    for size in SERVER_SIZES:
        if any(layout.num_gpus < size for layout in found):
            break
        most_stages = max(MOST_STAGES, size // NODE_GPUS)
        for layout in rank_layouts(job, device, size):
            is_shallow = layout.plan.job.deployment.pipeline_parallel_size <= most_stages
            if is_shallow and layout.plan.is_sure and (enough := _repeated(layout, concurrency)):
                found.append(enough)
    fewest = min((layout.num_gpus for layout in found), default=0)
    return sorted((layout for layout in found if layout.num_gpus == fewest), key=lambda layout: layout.rank)


def _repeated(layout: PlannedLayout, concurrency: int | None) -> PlannedLayout | None:
    """As many such servers as hold those requests, if one holds any."""
    if concurrency is None:
        return layout
    if not layout.concurrency:
        return None
    return replace(layout, num_servers=ceil_div(concurrency, layout.concurrency))


def _nearest_misses(job: Job, device: Device, concurrency: int | None) -> list[PlannedLayout]:
    """The layouts of the largest server, whose reasons show what more GPUs do not mend."""
    ranked = (rank_layouts(job, device, size, concurrency) for size in reversed(SERVER_SIZES))
    return next(filter(None, ranked))


def _require_sized(layout: PlannedLayout) -> None:
    memory = layout.plan.memory
    gap = memory.cache_gap if memory.stage.is_sized else layout.plan.job.model.body.weights_gap
    if gap:
        raise InputError(f"The requests that fit cannot be counted, because {gap}. Leave out --concurrency.")
