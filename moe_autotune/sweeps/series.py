"""Plans a sweep. A series is the cases that differ only in their token count, and so share one tuning."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_bytes
from moe_autotune.measure.routing import Routing
from moe_autotune.planning.fit.buckets import tuning_bytes
from moe_autotune.report.sweep_results import SweepRow
from moe_autotune.sweeps.sweep_file import Deployed, Sweep
from moe_autotune.tuning.tasks import Task, plan_tasks
from moe_autotune.workers.cluster import Cluster


@dataclass(frozen=True)
class Series:
    rows: tuple[SweepRow, ...]  # each `planned`, or `skipped` with its reason
    routing: Routing
    task: Task | None = None  # None if every row is skipped


def plan_sweep(sweep: Sweep, cluster: Cluster) -> list[Series]:
    """Nothing is allocated."""
    return [each for deployed in sweep.deployed for each in _plan_deployed(sweep, deployed, cluster)]


def _plan_deployed(sweep: Sweep, deployed: Deployed, cluster: Cluster) -> Iterator[Series]:
    def blank(backend: str, routing: Routing) -> SweepRow:
        labels: dict[str, Any] = {"model": deployed.model, "layout": deployed.layout, "precision": deployed.precision}
        return SweepRow(**labels, backend=backend, routing=str(routing), tokens=0, status="planned")

    def skipped(backend: str, routing: Routing, reason: str) -> Series:
        row = replace(blank(backend, routing), status="skipped", reason=reason)
        return Series(tuple(replace(row, tokens=tokens) for tokens in sweep.tokens or (1,)), routing)

    if isinstance(deployed.job, str):
        yield from (
            skipped(name, routing, deployed.job) for name in sweep.backends or ("any",) for routing in sweep.routings
        )
        return
    planned = plan_tasks(replace(deployed.job, backends=sweep.backends or deployed.job.backends), cluster)
    for name, reason in planned.skipped.items():
        yield from (skipped(name, routing, reason) for routing in sweep.routings)
    # Of an uneven split, the ranks with the most experts set the pace.
    largest = {name: backend.space.problem for name, backend in planned.plan.backends.items()}
    for task in (task for task in planned.tasks if task.space.problem == largest[task.space.name]):
        sizes = case_sizes(sweep.tokens, task.plan.buckets, planned.plan.tokens.serving)
        for routing in sweep.routings:
            try:
                routing.check(task.space.problem)
            except InputError as error:
                yield skipped(task.space.name, routing, str(error))
                continue
            rows = (replace(blank(task.space.name, routing), tokens=tokens) for tokens in sizes)
            yield Series(tuple(_within_budget(row, task, planned.plan.budget.bytes) for row in rows), routing, task)


def case_sizes(listed: tuple[int, ...], buckets: tuple[int, ...], reachable_tokens: int) -> list[int]:
    """The listed sizes, or else the buckets; with one between buckets and one above them, where there is none."""
    sizes, top = set(listed or buckets), buckets[-1]
    if len(buckets) > 1 and all(tokens in buckets or tokens > top for tokens in sizes):
        sizes.add((buckets[-2] + top + 1) // 2)
    if max(sizes) <= top < reachable_tokens:
        sizes.add(min(2 * top, reachable_tokens))
    return sorted(sizes)


def _within_budget(row: SweepRow, task: Task, budget_bytes: int) -> SweepRow:
    needed_bytes = tuning_bytes(task.space, row.tokens, task.plan.piece_tokens if task.space.serves else None)
    if needed_bytes <= budget_bytes:
        return row
    reason = f"needs {format_bytes(needed_bytes)}, and the budget is {format_bytes(budget_bytes)}"
    return replace(row, status="skipped", reason=reason)
