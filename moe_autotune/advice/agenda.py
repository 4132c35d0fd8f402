"""The agenda: all that a run of `tune` will do, decided before anything is allocated or written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.advice.gaps import budget_warning
from moe_autotune.advice.installed import for_installed_release
from moe_autotune.advice.lineup import Lineup, comparable_tasks, obstacle_to_advice, obstacle_to_asking, plan_lineup
from moe_autotune.advice.record import Size
from moe_autotune.advice.sizes import choose_sizes, read_sizes
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.problem import Problem
from moe_autotune.planning.job import Job
from moe_autotune.tuning.asking import Asked, ask_engine
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.settings_reader import read_settings
from moe_autotune.tuning.tasks import Tasks, plan_tasks
from moe_autotune.tuning.tuner import Outcome
from moe_autotune.workers.cluster import Cluster


@dataclass(frozen=True)
class Agenda:
    settings: Settings
    tasks: Tasks  # of our own backends
    lineup: Lineup | None = None  # the engine's kernels, if they will be compared
    sizes: tuple[Size, ...] = ()  # at which
    no_advice: str | None = None  # or else why not

    def require_results(self, outcome: Outcome) -> None:
        """Some backend must have results for every rank."""
        # An engine may build the layer otherwise for another kernel, so each backend has problems of its own.
        tuned = {cache.problem for cache in outcome.caches.values()}
        untuned: dict[str, list[Problem]] = {}
        for task in (*self.tasks.tasks, *(self.lineup.first_tasks if self.lineup else ())):
            problems = untuned.setdefault(task.space.name, [])
            if task.space.problem not in tuned:
                problems.append(task.space.problem)
        for problem in min(untuned.values(), key=len):
            reasons = [f"\n  {space.name}: {why}" for space, why in outcome.dropped.items() if space.problem == problem]
            raise MoeAutotuneError(f"No backend could be tuned for {problem}:{''.join(reasons)}")


def make_agenda(job: Job, options: Mapping[str, Any], cluster: Cluster, note: Callable[[str], object]) -> Agenda:
    """From `tune`'s options, in which None stands for a default. `note` is told what will be done."""
    settings = read_settings({key: value for key, value in options.items() if value is not None}, Path())
    wanted = read_sizes(options.get("sizes"))
    asked = _ask(for_installed_release(job, cluster), cluster, note)
    job = asked.job
    obstacle = obstacle_to_advice(job, cluster)
    tasks = plan_tasks(job, cluster) if obstacle else comparable_tasks(job, cluster)
    lineup = None if obstacle else plan_lineup(tasks, asked)
    if settings.allows_varying:
        tasks = tasks.allowing_varying()
    if not (lineup and lineup.first_tasks):
        tasks.require_some()
    for line in tasks.described():
        note(line)

    if lineup is None:
        expects_advice = job.launch or options.get("sizes") or (tasks.plan.device.is_gpu and not job.backends)
        if expects_advice:
            note(f"There will be no advice on what to serve with. {obstacle}")
        return Agenda(settings, tasks, no_advice=obstacle)
    note(lineup.description)
    if warning := budget_warning(lineup, tasks, settings):
        note(warning)
    sizes = choose_sizes(wanted, lineup.buckets, job.deployment.data_parallel_size) if lineup.buckets else ()
    return Agenda(settings, tasks, lineup, sizes)


def _ask(job: Job, cluster: Cluster, note: Callable[[str], object]) -> Asked:
    """A dry run for a preset GPU has no workers, so it goes by our rules."""
    if not cluster.slots or obstacle_to_asking(job, cluster):
        return Asked(job)
    note(f"Asking {job.engine.title} which kernels it builds for this job.")
    return ask_engine(job, cluster)
