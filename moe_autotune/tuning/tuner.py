"""The tuner: from planned buckets to caches in a folder."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moe_autotune.backends.space import Space
from moe_autotune.cache import BackendResult, TacticCache
from moe_autotune.cache.store import store_results
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.measure.meter import Workload
from moe_autotune.tuning.backend_tuner import tune_backend
from moe_autotune.tuning.device_tuner import Assignment
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.journaled_meter import VARIES, JournaledMeter, OutOfTimeError
from moe_autotune.tuning.progress import Progress, Share
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task, check_deny_rules
from moe_autotune.tuning.time_budget import TimeBudget
from moe_autotune.workers.cluster import Cluster


@dataclass
class Outcome:
    """What a run made."""

    caches: dict[Path, TacticCache] = field(default_factory=dict)
    results: dict[Space, BackendResult] = field(default_factory=dict)  # without what the caches kept from before
    dropped: dict[Space, str] = field(default_factory=dict)  # the tasks that gave nothing, and why
    unreached: list[Space] = field(default_factory=list)  # those of them that the time budget did not reach
    trials_run: int = 0
    trials_reused: int = 0

    def stored(self, space: Space) -> BackendResult:
        """A task's results as its cache now has them, with whatever was better founded before."""
        caches = (cache for cache in reversed(self.caches.values()) if cache.problem == space.problem)
        return next(cache.backends[space.name] for cache in caches if space.name in cache.backends)

    def count_trials(self, tuner: "Tuner") -> None:
        self.trials_run = tuner.trials_run
        self.trials_reused = tuner.trials_reused


class Tuner:
    """Tunes on a cluster, keeping a journal for each problem in the folder."""

    def __init__(
        self, cluster: Cluster, folder: Path, progress: Progress | None = None, *, fresh: bool = False
    ) -> None:
        """With `fresh`, it measures again what the journals already hold."""
        self.cluster, self.folder, self.progress = cluster, folder, progress or Progress()
        self._fresh = fresh
        self._journals: dict[Problem, Journal] = {}

    @property
    def trials_run(self) -> int:
        return sum(journal.trials_run for journal in self._journals.values())

    @property
    def trials_reused(self) -> int:
        return sum(journal.trials_reused for journal in self._journals.values())

    def journal(self, problem: Problem) -> Journal:
        if problem not in self._journals:
            journal = Journal(self.folder, problem, self.cluster.environment, fresh=self._fresh)
            if journal.damaged_lines:
                self.progress.note(f"Passing over {journal.damaged_lines} damaged line(s) in {journal.path}.")
            self._journals[problem] = journal
        return self._journals[problem]

    def meter(self, workload: Workload, settings: Settings) -> JournaledMeter:
        """On the first device, for what is timed after tuning. Close it."""
        cluster, journal = self.cluster, self.journal(workload.space.problem)
        return JournaledMeter(cluster.slots[0], workload, journal, settings.trial_limit_s, cluster.cpu_threads)

    def run(
        self,
        tasks: Sequence[Task],
        settings: Settings,
        outcome: Outcome | None = None,
        budget: TimeBudget | None = None,
    ) -> Outcome:
        """Tune each task and store its results, adding to `outcome`. One that cannot run is reported and left out.

        `budget` is for a run whose time has already begun, or that has more to do afterwards.
        """
        for task in tasks:
            settings.routing.check(task.space.problem)
        outcome = outcome or Outcome()
        if not (outcome.results or outcome.dropped):  # a run's later tasks may lack the backends that a rule is for
            for message in check_deny_rules(settings, tasks):
                self.progress.note(message)
        budget = budget or TimeBudget.starting_now(settings.time_budget_s)
        self.progress.expect(len(tasks))
        self.progress.deadline_s = budget.end_s if settings.time_budget_s else None
        for index, task in enumerate(tasks):
            space = task.space
            try:
                if budget.is_spent and outcome.results:
                    outcome.unreached.append(space)
                    self.progress.advance(1, measured=False)
                    raise OutOfTimeError
                result = self.tune(task, settings, budget.search_deadline_s(len(tasks) - index), budget.end_s)
            except (UnavailableError, OutOfTimeError) as error:
                outcome.dropped[space] = str(error)
                self.progress.note(f"Skipping {space.name}: {error}")
                continue
            path, cache = self.store(space, result, settings, self.folder)
            outcome.caches[path] = cache
            outcome.results[space] = result
        outcome.count_trials(self)
        return outcome

    def tune(
        self, task: Task, settings: Settings, deadline_s: float = math.inf, end_s: float = math.inf
    ) -> BackendResult:
        """One task's results, not yet stored: one unit of progress. Raises `UnavailableError` if nothing works.

        Its searches end by `deadline_s`, and nothing is measured after `end_s` but its first default.
        """
        share = Share(self.progress)
        assignment = Assignment(
            space=task.space,
            buckets=task.plan.buckets,
            settings=settings,
            journal=self.journal(task.space.problem),
            cpu_threads=self.cluster.cpu_threads,
            deadline_s=deadline_s,
            end_s=end_s,
            progress=self.progress,
            share=share,
        )
        if task.space.first_use_note:
            self.progress.note(f"{task.space.name}: {task.space.first_use_note}")
        try:
            return tune_backend(assignment, task.plan, self.cluster.slots)
        finally:
            share.finish()

    def store(self, space: Space, result: BackendResult, settings: Settings, folder: Path) -> tuple[Path, TacticCache]:
        """Add a task's results to their cache in that folder."""
        allows = functools.partial(_may_stay, settings=settings, result=result)
        return store_results(
            folder,
            space.problem,
            self.cluster.environment,
            {space.name: result},
            allows=allows,
            note=self.progress.note,
        )


def _may_stay(tactic: Tactic, settings: Settings, result: BackendResult) -> bool:
    """Whether an earlier run's winner may stay in the cache, given what this run was told and has seen."""
    has_varied = any(each.params == tactic.params and VARIES in each.reason for each in result.rejections)
    return not (has_varied or settings.denies(tactic))
