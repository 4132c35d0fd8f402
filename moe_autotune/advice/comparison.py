"""The whole comparison: time each kernel, export the results, re-time the contenders, and decide."""

import contextlib
from dataclasses import replace
from pathlib import Path

from moe_autotune.advice.conclusion import Findings, conclude
from moe_autotune.advice.contenders import Contender, export_results, make_contender
from moe_autotune.advice.gaps import duel_allowance_s, skipped_tuners, unfinished_searches
from moe_autotune.advice.judging import best
from moe_autotune.advice.lineup import Entrant, Lineup
from moe_autotune.advice.record import Advice, Phase, Row, Size, Status
from moe_autotune.advice.rows import RowMaker
from moe_autotune.advice.sizes import Wanted, choose_sizes
from moe_autotune.cache import BackendResult
from moe_autotune.cache.folder import shape_stem
from moe_autotune.export.provenance import Export
from moe_autotune.tuning.duel import Duels, ForfeitError, Terms
from moe_autotune.tuning.journaled_bench import OutOfTimeError
from moe_autotune.tuning.layer_setup import layer_space
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task, Tasks
from moe_autotune.tuning.time_budget import TimeBudget
from moe_autotune.tuning.tuner import Outcome, Tuner

_WITHIN_REACH = 0.85  # a first pass that is further behind the baseline than this is not down to drift


class Comparison:
    """`run` fills `outcome` as a plain tune would, and gives the advice."""

    def __init__(self, lineup: Lineup, wanted: Wanted, tuner: Tuner, settings: Settings) -> None:
        self._lineup = lineup
        self._job = lineup.plan.job
        self._device = lineup.plan.device
        self._tuner = tuner
        self._settings = settings
        self._budget = TimeBudget.starting_now(settings.time_budget_s, duel_allowance_s(lineup, settings))
        self._sizes = comparison_sizes(lineup, wanted)
        stem = shape_stem(lineup.plan.problems[0], self._device)
        self._export_folder = Path(tuner.folder, f"{self._job.engine.name}-{stem}").resolve()
        self._baseline_fault: str | None = None
        self._unexported: list[Row] = []
        self._unduelled: list[str] = []  # a phrase for each contender that the time did not reach
        self.outcome = Outcome()

    def run(self, own_tasks: Tasks) -> Advice:
        """`own_tasks` are those of our backends."""
        exports = self._measure_and_export(list(own_tasks.tasks))
        baseline = self._result(self._lineup.baseline)
        sizes = self._trusted_sizes(baseline)
        trusted = None if self._baseline_fault else baseline
        maker = RowMaker(self._job, self._device, sizes, trusted, allows_varying=self._settings.allows_varying)
        made = [make_contender(self._job, export, self.outcome, self._device) for export in exports.values()]
        contenders = [each for each in made if isinstance(each, Contender)]
        rows = self._rows([each for each in contenders if not self._is_the_baseline(each)], maker, sizes)
        rows += [*self._unexported, *(each for each in made if isinstance(each, Row))]
        advised = None if self._baseline_fault else best(rows)
        findings = Findings(
            job=self._job,
            environment=self._tuner.cluster.environment,
            sizes=sizes,
            left_out=[size for size in self._sizes if size not in sizes],
            rows=self._all_rows(rows, maker, advised),
            advised=advised,
            contenders=contenders,
            export_folder=self._export_folder if exports else None,
            top_tokens=min((result.buckets[-1] for result in self.outcome.results.values()), default=0),
            unfinished=[*unfinished_searches(self.outcome), *self._unduelled],
            skipped_tuners=skipped_tuners(self._lineup, own_tasks, self.outcome),
        )
        return conclude(findings)

    def _measure_and_export(self, own_tasks: list[Task]) -> dict[str, Export]:
        first_tasks = self._lineup.first_tasks
        exports = self._tune([*first_tasks, *own_tasks])
        # A kernel whose tuning or export failed can still be served as it is shipped.
        has_baseline = self._result(self._lineup.baseline) is not None
        waiting = [each for each in self._lineup.others if each.kernel.backend not in exports or not has_baseline]
        tasks = [task for entrant in waiting for task in entrant.tasks if task not in first_tasks]
        return self._tune(tasks) if tasks else exports

    def _tune(self, tasks: list[Task]) -> dict[str, Export]:
        self._tuner.run(tasks, self._settings, self.outcome, self._budget)
        exports, self._unexported = export_results(self._job, self.outcome, self._export_folder)
        return exports

    def _result(self, entrant: Entrant) -> BackendResult | None:
        return self.outcome.results.get(entrant.tasks[0].space) if entrant.tasks else None

    def _fault(self, entrant: Entrant) -> str | None:
        return entrant.obstacle or self.outcome.dropped.get(entrant.tasks[0].space)

    def _trusted_sizes(self, baseline: BackendResult | None) -> list[Size]:
        """Those at which the baseline ran as the server would. With none that matters, there is no baseline."""
        if baseline is None:
            self._baseline_fault = self._fault(self._lineup.baseline)
            return list(self._sizes)
        if baseline.limited_by == "time":
            self._baseline_fault = str(OutOfTimeError())
            return list(self._sizes)
        trusted = {winner.tokens for winner in baseline.winners if not winner.doubt}
        sizes = [size for size in self._sizes if size.tokens in trusted]
        phases_before = {size.phase for size in self._sizes if size.matters}
        for phase in phases_before - {size.phase for size in sizes if size.matters}:
            self._baseline_fault = f"it could not be run as the server would at any {phase} size that matters"
        return list(self._sizes) if self._baseline_fault else sizes

    def _is_the_baseline(self, contender: Contender) -> bool:
        """The baseline's own kernel contends only where we found better tactics than the server has."""
        return contender.kernel.name == self._lineup.baseline.kernel.name and not contender.change.variables

    def _rows(self, contenders: list[Contender], maker: RowMaker, sizes: list[Size]) -> list[Row]:
        first = {each.backend: maker.first_pass(each) for each in contenders if each.first_pass}
        if self._baseline_fault:
            return list(first.values())
        eager = [size for size in sizes if self._is_eager(size)]
        # The first pass timed graphs, which say little of a server that decodes without them.
        least_gain = 0.0 if any(size.phase is Phase.DECODE for size in eager) else _WITHIN_REACH
        close = [each for each in contenders if each.backend not in first or _reaches(first[each.backend], least_gain)]
        progress = self._tuner.progress
        progress.expect(len(close) / 2)
        baseline = self._lineup.baseline.tasks[0].space
        terms = Terms(
            sizes=tuple(size.tokens for size in sizes),
            eager_sizes=frozenset(size.tokens for size in eager),
            settings=self._settings,
            budget_bytes=self._lineup.plan.budget.bytes,
            end_s=self._budget.end_s,
        )
        duels = Duels(baseline, terms, self._tuner)
        retimed = {}
        with contextlib.closing(duels):
            for contender in close:
                progress.status(f"timing {contender.label} in turns with the baseline")
                retimed[contender.backend] = self._duel(duels, contender, maker)
                progress.advance(1 / 2, measured=False)
        self.outcome.count_trials(self._tuner)
        return list((first | retimed).values())

    def _is_eager(self, size: Size) -> bool:
        job = self._job
        return size.tokens > job.deployment.graph_tokens(job.model, self._device, is_decode=size.phase is Phase.DECODE)

    def _duel(self, duels: Duels, contender: Contender, maker: RowMaker) -> Row:
        problem = contender.job.problems(self._device)[0]
        space = layer_space(contender.job, contender.kernel.name, problem, self._device)
        folder = self._export_folder if contender.change.variables else None
        if not self._baseline_fault:
            try:
                return maker.retimed(contender, duels.against(space, folder))
            except OutOfTimeError as error:
                self._unduelled.append(f"{contender.label} was not timed in turns with the baseline")
                return maker.not_timed(contender, str(error))
            except ForfeitError as error:
                if not error.by_baseline:
                    return maker.not_timed(contender, str(error))
                self._baseline_fault = str(error)
        return maker.not_timed(contender, "there is no baseline to time it against")

    def _all_rows(self, timed: list[Row], maker: RowMaker, advised: Row | None) -> list[Row]:
        """The baseline, the others from the fastest down, and then those that have only a reason."""
        name = self._lineup.baseline.kernel.name
        if self._baseline_fault:
            first = Row(label=name, kernel=name, status=Status.NOT_TIMED, reason=self._baseline_fault)
            timed = [_without_gain(row) for row in timed]
        else:
            first = maker.baseline(name, advised or next((row for row in timed if row.is_retimed), None))
        rows = [first, *sorted(timed, key=lambda row: -(row.gain or 0))]
        for entrant in self._lineup.others:
            name = entrant.kernel.name
            if all(row.kernel != name for row in timed):
                reason = self._fault(entrant) or "its results could not be exported"
                rows.append(Row(label=name, kernel=name, status=Status.NOT_TIMED, reason=reason))
        for name, reason in self._lineup.refused.items():
            if all(row.kernel != name for row in timed):
                rows.append(Row(label=name, kernel=name, status=Status.REFUSED, reason=reason))
        return rows


def comparison_sizes(lineup: Lineup, wanted: Wanted) -> tuple[Size, ...]:
    """Raises `InputError` for a size beyond the buckets."""
    if not lineup.buckets:
        return ()
    return choose_sizes(wanted, lineup.buckets, lineup.plan.job.deployment.data_parallel_size)


def _reaches(row: Row, least_gain: float) -> bool:
    return row.gain is not None and row.gain >= least_gain


def _without_gain(row: Row) -> Row:
    timings = tuple(replace(timing, baseline_layer_us=None, gain=None) for timing in row.timings)
    is_judged = row.status in (Status.FASTER, Status.MIXED, Status.SAME, Status.SLOWER)
    row = replace(row, gain=None, timings=timings)
    return replace(row, status=Status.TIMED, reason="") if is_judged else row
