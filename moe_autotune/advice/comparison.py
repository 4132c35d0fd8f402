"""The whole comparison: time each kernel, export the results, re-time the contenders, and decide."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moe_autotune.advice.agenda import Agenda
from moe_autotune.advice.conclusion import Findings
from moe_autotune.advice.contenders import Contender, export_results, make_contender
from moe_autotune.advice.gaps import duel_allowance_s, skipped_tuners, unfinished_searches
from moe_autotune.advice.judging import best
from moe_autotune.advice.lineup import Entrant
from moe_autotune.advice.record import Advice, Phase, Row, Size, Status
from moe_autotune.advice.rows import RowMaker
from moe_autotune.advice.shipping import conclude_and_ship
from moe_autotune.cache import BackendResult
from moe_autotune.cache.folder import shape_stem
from moe_autotune.export.provenance import Export
from moe_autotune.export.withdrawal import why_withdrawn
from moe_autotune.tuning.duel import Duels, ForfeitError, Terms
from moe_autotune.tuning.journaled_meter import OutOfTimeError
from moe_autotune.tuning.layer_setup import layer_space
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.time_budget import TimeBudget
from moe_autotune.tuning.tuner import Outcome, Tuner

_WITHIN_REACH = 0.85  # a first pass that is further behind the baseline than this is not down to drift
_NO_BASELINE = "there is no baseline to time it against"


class _Duelled(NamedTuple):
    rows: dict[str, Row]  # by the contenders' backends
    unreached: list[str]  # a phrase for each contender that the time did not reach
    baseline_fault: str | None  # why no row can be set against the baseline


class Comparison:
    """`run` fills `outcome` as a plain tune would, and gives the advice."""

    def __init__(self, agenda: Agenda, tuner: Tuner, outcome: Outcome) -> None:
        lineup, settings = agenda.lineup, agenda.settings
        assert lineup is not None
        self._agenda = agenda
        self._lineup = lineup
        self._job = lineup.plan.job
        self._device = lineup.plan.device
        self._tuner = tuner
        self._outcome = outcome
        self._budget = TimeBudget.starting_now(settings.time_budget_s, duel_allowance_s(lineup, settings))
        stem = shape_stem(lineup.plan.problems[0], self._device)
        self._export_folder = Path(tuner.folder, f"{self._job.engine.name}-{stem}").resolve()

    def run(self) -> Advice:
        exports, unexported = self._measure_and_export()
        made = [make_contender(self._job, export, self._outcome, self._device) for export in exports.values()]
        refused = [each for each in made if isinstance(each, Row)]
        rivals = [each for each in made if isinstance(each, Contender) and not self._is_the_baseline(each)]
        sizes, fault = self._trusted_sizes()
        baseline = None if fault else self._result(self._lineup.baseline)
        maker = RowMaker(self._job, self._device, sizes, baseline, allows_varying=self._agenda.settings.allows_varying)

        first_pass = {each.backend: maker.first_pass(each) for each in rivals if each.first_pass}
        duels = _Duelled({}, [], fault) if fault else self._duel(rivals, first_pass, maker, sizes)
        rows = [*(first_pass | duels.rows).values(), *unexported, *refused]
        rows = list(map(self._unless_withdrawn, rows))
        advised = None if duels.baseline_fault else best(rows)

        findings = Findings(
            job=self._job,
            environment=self._tuner.cluster.environment,
            sizes=sizes,
            left_out=[size for size in self._agenda.sizes if size not in sizes],
            rows=self._all_rows(rows, maker, advised, duels.baseline_fault),
            winner=next((each for each in rivals if advised and each.backend == advised.backend), None),
            export_folder=self._export_folder if exports else None,
            top_tokens=self._top_tokens(advised),
            unfinished=[*unfinished_searches(self._outcome), *duels.unreached],
            skipped_tuners=skipped_tuners(self._lineup, self._agenda.tasks, self._outcome),
            engine_notes=self._lineup.notes,
        )
        return conclude_and_ship(findings, self._tuner.folder)

    def _top_tokens(self, advised: Row | None) -> int:
        results = self._outcome.results
        spaces = [space for space in results if advised and space.name == advised.backend] or results
        return min((results[space].buckets[-1] for space in spaces), default=0)

    def _measure_and_export(self) -> tuple[dict[str, Export], list[Row]]:
        """As `export_results` gives them."""
        first_tasks = self._lineup.first_tasks
        exports, unexported = self._tune([*first_tasks, *self._agenda.tasks.tasks])
        # A kernel whose tuning or export failed can still be served as it is shipped.
        has_baseline = self._result(self._lineup.baseline) is not None
        waiting = [each for each in self._lineup.others if each.kernel.backend not in exports or not has_baseline]
        tasks = [task for entrant in waiting for task in entrant.tasks if task not in first_tasks]
        return self._tune(tasks) if tasks else (exports, unexported)

    def _tune(self, tasks: list[Task]) -> tuple[dict[str, Export], list[Row]]:
        self._tuner.run(tasks, self._agenda.settings, self._outcome, self._budget)
        return export_results(self._job, self._outcome, self._export_folder)

    def _result(self, entrant: Entrant) -> BackendResult | None:
        return self._outcome.results.get(entrant.tasks[0].space) if entrant.tasks else None

    def _fault(self, entrant: Entrant) -> str | None:
        return entrant.obstacle or self._outcome.dropped.get(entrant.tasks[0].space)

    def _trusted_sizes(self) -> tuple[list[Size], str | None]:
        """Those at which the baseline ran as the server would. Or else all, and why there is no baseline."""
        wanted = list(self._agenda.sizes)
        baseline = self._result(self._lineup.baseline)
        if baseline is None:
            return wanted, self._fault(self._lineup.baseline)
        if baseline.limited_by == "time":
            return wanted, str(OutOfTimeError())
        trusted = {winner.tokens for winner in baseline.winners if not winner.doubt}
        for phase in Phase:
            deciding = {size.tokens for size in wanted if size.matters and size.phase is phase}
            if deciding and deciding.isdisjoint(trusted):
                return wanted, f"it could not be run as the server would at any {phase} size that matters"
        return [size for size in wanted if size.tokens in trusted], None

    def _is_the_baseline(self, contender: Contender) -> bool:
        """The baseline's own kernel contends only where we found better tactics than the server has."""
        return contender.kernel.name == self._lineup.baseline.kernel.name and not contender.change.variables

    def _duel(self, rivals: list[Contender], first: dict[str, Row], maker: RowMaker, sizes: list[Size]) -> _Duelled:
        """Time each rival in turns with the baseline, unless its first pass left it far behind."""
        eager = [size for size in sizes if self._is_eager(size)]
        # The first pass timed graphs, which say little of a server that decodes without them.
        least_gain = 0.0 if any(size.phase is Phase.DECODE for size in eager) else _WITHIN_REACH
        behind = {name for name, row in first.items() if row.gain is None or row.gain < least_gain}
        close = [each for each in rivals if each.backend not in behind]
        terms = Terms(
            sizes=tuple(size.tokens for size in sizes),
            eager_sizes=frozenset(size.tokens for size in eager),
            settings=self._agenda.settings,
            budget_bytes=self._lineup.plan.budget.bytes,
            end_s=self._budget.end_s,
        )
        with contextlib.closing(Duels(self._lineup.baseline.tasks[0].space, terms, self._tuner)) as duels:
            duelled = self._each_in_turn(duels, close, maker)
        self._outcome.count_trials(self._tuner)
        return duelled

    def _each_in_turn(self, duels: Duels, rivals: list[Contender], maker: RowMaker) -> _Duelled:
        progress = self._tuner.progress
        progress.expect(len(rivals) / 2)
        rows, unreached = {}, []
        for index, rival in enumerate(rivals):
            progress.status(f"timing {rival.label} in turns with the baseline")
            space = layer_space(rival.job, rival.kernel.name, rival.job.problems(self._device)[0], self._device)
            folder = self._export_folder if rival.change.variables else None
            try:
                rows[rival.backend] = maker.retimed(rival, duels.against(space, folder))
            except OutOfTimeError as error:
                rows[rival.backend] = maker.not_timed(rival, str(error))
                unreached.append(f"{rival.label} was not timed in turns with the baseline")
            except ForfeitError as error:
                if error.by_baseline:
                    rows |= {each.backend: maker.not_timed(each, _NO_BASELINE) for each in rivals[index:]}
                    progress.advance(len(rivals[index:]) / 2, measured=False)
                    return _Duelled(rows, unreached, str(error))
                rows[rival.backend] = maker.not_timed(rival, str(error))
            progress.advance(1 / 2, measured=False)
        return _Duelled(rows, unreached, None)

    def _unless_withdrawn(self, row: Row) -> Row:
        """Advice that `bench` took back is never given again."""
        if row.status is not Status.FASTER or not row.backend:
            return row
        problem, here = self._job.problems(self._device)[0], self._tuner.cluster.environment
        reason = why_withdrawn(self._tuner.folder, self._job.engine.name, row.backend, problem, here)
        return replace(row, status=Status.WITHDRAWN, reason=reason) if reason else row

    def _is_eager(self, size: Size) -> bool:
        job = self._job
        return size.tokens > job.deployment.graph_tokens(job.model, self._device, is_decode=size.phase is Phase.DECODE)

    def _all_rows(
        self, timed: list[Row], maker: RowMaker, advised: Row | None, baseline_fault: str | None
    ) -> list[Row]:
        """The baseline, the others from the fastest down, and then those that have only a reason."""
        name = self._lineup.baseline.kernel.name
        if baseline_fault:
            first = Row(label=name, kernel=name, status=Status.NOT_TIMED, reason=baseline_fault)
            timed = [_without_gain(row) for row in timed]
        else:
            first = maker.baseline(name, advised or next((row for row in timed if row.is_retimed), None))
        rows = [first, *sorted(timed, key=lambda row: -(row.gain or 0))]
        otherwise = _NO_BASELINE if baseline_fault else "its results could not be exported"
        untimed = [(each.kernel.name, Status.NOT_TIMED, self._fault(each) or otherwise) for each in self._lineup.others]
        refused = [(name, Status.REFUSED, reason) for name, reason in self._lineup.refused.items()]
        for name, status, reason in (*untimed, *refused):
            if all(row.kernel != name for row in timed):
                rows.append(Row(label=name, kernel=name, status=status, reason=reason))
        return rows


def _without_gain(row: Row) -> Row:
    timings = tuple(replace(timing, baseline_layer_us=None, gain=None) for timing in row.timings)
    is_judged = row.status in (Status.FASTER, Status.MIXED, Status.SAME, Status.SLOWER)
    row = replace(row, gain=None, timings=timings)
    return replace(row, status=Status.TIMED, reason="") if is_judged else row
