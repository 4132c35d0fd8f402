"""Runs a sweep: tune each series, then time its sizes as they would be served."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from moe_autotune.backends.space import Space
from moe_autotune.cache import BackendResult
from moe_autotune.core.buckets import bucket_index, even_pieces
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import format_tokens
from moe_autotune.measure.meter import Workload
from moe_autotune.measure.roofline import layer_work
from moe_autotune.measure.trial import Failure
from moe_autotune.report.sweep_results import SweepRow
from moe_autotune.sweeps.series import Series
from moe_autotune.tuning.journaled_meter import JournaledMeter, MeterError
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import check_deny_rules
from moe_autotune.tuning.time_budget import TimeBudget
from moe_autotune.tuning.tuner import Tuner

_TIMING_WORK = 0.5  # beside one unit of progress for tuning


def run_series(series: Sequence[Series], settings: Settings, tuner: Tuner) -> Iterator[tuple[SweepRow, ...]]:
    """Each series' rows, as it finishes."""
    for message in check_deny_rules(settings, [each.task for each in series if each.task]):
        tuner.progress.note(message)
    left = sum(each.task is not None for each in series)
    tuner.progress.expect(left * (1 + _TIMING_WORK))
    budget = TimeBudget.starting_now(settings.time_budget_s)
    for each in series:
        if not each.task:
            yield each.rows
            continue
        space, routed = each.task.space, replace(settings, routing=each.routing)
        first = each.rows[0]
        tuner.progress.subject = f"{first.model}, {first.layout}, {first.precision}, {first.routing}"
        try:
            result = tuner.tune(each.task, routed, budget.search_deadline_s(left))
        except UnavailableError as error:
            tuner.progress.advance(_TIMING_WORK, measured=False)
            yield tuple(_failed(row, str(error)) if row.status == "planned" else row for row in each.rows)
        else:
            result = _stored(result, space, routed, tuner)
            trials_before = tuner.trials_run
            rows = _time_rows(each.rows, space, result, routed, tuner)
            tuner.progress.advance(_TIMING_WORK, measured=tuner.trials_run > trials_before)
            yield rows
        left -= 1


def _stored(result: BackendResult, space: Space, settings: Settings, tuner: Tuner) -> BackendResult:
    """The result with the winners that its cache then holds, some of which a further search may have left."""
    folder = tuner.folder / "caches" / re.sub(r"[^\w.]+", "-", str(settings.routing)).strip("-")
    _, cache = tuner.store(space, result, settings, folder)
    stored = cache.backends[space.name]
    by_bucket = {winner.tokens: winner for winner in stored.winners}
    winners = tuple(by_bucket.get(winner.tokens, winner) for winner in result.winners)
    return replace(result, winners=winners, rejections=stored.rejections)


def _time_rows(
    rows: Sequence[SweepRow], space: Space, result: BackendResult, settings: Settings, tuner: Tuner
) -> tuple[SweepRow, ...]:
    done = {row.tokens: row for row in rows if row.status != "planned"}
    while waiting := [row for row in rows if row.tokens not in done]:
        piece_tokens = result.piece_tokens if space.serves else None
        workload = Workload(space, waiting[-1].tokens, settings.routing, settings.seed, piece_tokens)
        with contextlib.closing(tuner.meter(workload, settings)) as meter:
            try:
                for row in waiting:
                    tuner.progress.status(f"{space.name}: timing {format_tokens(row.tokens)}")
                    done[row.tokens] = _time_row(row, workload, result, meter)
            except MeterError as error:
                # Without its largest size, the arena may fit.
                lost = waiting[-1:] if error.failure is Failure.OUT_OF_MEMORY else waiting
                done = {row.tokens: _failed(row, str(error)) for row in lost} | done
    return tuple(done[row.tokens] for row in rows)


def _time_row(row: SweepRow, workload: Workload, result: BackendResult, meter: JournaledMeter) -> SweepRow:
    space, tokens = workload.space, row.tokens
    pieces = even_pieces(tokens, workload.piece_tokens or tokens)
    piece_tokens = max(piece.stop - piece.start for piece in pieces)
    winner = result.winners[bucket_index(result.buckets, piece_tokens)]
    tuned, default = Tactic(space.name, winner.params), Tactic(space.name, winner.default_params)
    if piece_tokens > winner.tokens:
        default = meter.candidates(piece_tokens).default
        if not space.serves or space.rejects(tuned, piece_tokens):  # as an export, or TunedMoE, serves this size
            tuned = default
    verified = meter.verify(tuned, (tokens,))
    trials = (verified,) if verified.failure else meter.compare(list(dict.fromkeys([default, tuned])), tokens)
    if failed := next((trial for trial in trials if trial.failure), None):
        return _failed(row, f"{failed.failure}: {failed.reason}")
    latency_us, work = trials[-1].latency_us, layer_work(space.problem, workload.routing, tokens, workload.seed)
    roofline_us = meter.roofline().latency_us(work)
    return replace(
        row,
        status="ok",
        position="above" if tokens > result.buckets[-1] else "at" if tokens in result.buckets else "between",
        bucket=winner.tokens,
        pieces=len(pieces),
        tactic=str(tuned),
        latency_us=latency_us,
        spread_us=trials[-1].spread_us,
        samples=len(trials[-1].samples_us),
        default_latency_us=trials[0].latency_us,
        gain=trials[0].latency_us / latency_us,
        tflop_per_s=work.flops / latency_us / 1e6,
        gb_per_s=work.moved_bytes / latency_us / 1e3,
        roofline_us=roofline_us,
        over_roofline=latency_us / roofline_us,
        estimated_bytes=space.scratch_bytes(piece_tokens),
        measured_bytes=verified.peak_bytes,
        rejections=tuple(each for each in result.rejections if each.tokens == winner.tokens),
    )


def _failed(row: SweepRow, reason: str) -> SweepRow:
    return replace(row, status="failed", reason=reason)
