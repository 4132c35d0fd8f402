"""Duels: two of an engine's layers, each in a worker of its own, timed in turns so that drift hits both alike.

A duel is journaled in rounds. Each is a fair comparison by itself, so the next run can add to those of the last.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moe_autotune.backends.space import Space
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.faster import Gain, paired_gain
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import GIB, format_tokens
from moe_autotune.measure.meter import Workload
from moe_autotune.measure.trial import Failure, Trial
from moe_autotune.planning.fit.buckets import ROUTING_SAMPLES, tuning_bytes
from moe_autotune.tuning.finals import MOST_ROUNDS
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.journaled_meter import VARIES, JournaledMeter, MeterError
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tuner import Tuner

# The sides, 0 for the baseline, lead in turn, which cancels a steady drift. Each turn times a few fresh routings.
_TURNS = (1, 0, 0, 1)
_TURNS_TOGETHER = 4 * _TURNS  # where a change of sides starts no worker
_ROUND_SAMPLES = _TURNS.count(0) * ROUTING_SAMPLES  # of one side at one size, in the shortest round
_LEAST_SAMPLES = 2 * _ROUND_SAMPLES
_CONTEXT_BYTES = GIB  # CUDA's own, in the second worker

_Samples = tuple[list[float], list[float]]  # each side's, in microseconds; those of equal index had the same routing


class Duel(NamedTuple):
    gains: dict[int, Gain]  # by size
    tactics: list[Tactic]  # the challenger's
    newly_varying: list[int]  # the sizes at which the baseline's output repeats, and the challenger's does not


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What all of one baseline's duels have in common."""

    sizes: tuple[int, ...]  # rising
    eager_sizes: frozenset[int]  # those that the server runs outside a graph
    settings: Settings
    budget_bytes: int  # the room beside one layer's weights
    end_s: float  # on the monotonic clock


class ForfeitError(MoeAutotuneError):
    """One side could not be timed."""

    def __init__(self, reason: str, *, by_baseline: bool, is_certain: bool) -> None:
        super().__init__(reason)
        self.by_baseline = by_baseline
        self.is_certain = is_certain  # if not, the other side's worker may have been in the way


class _Side:
    def __init__(self, space: Space, terms: Terms, tuner: Tuner, is_baseline: bool, folder: Path | None = None) -> None:
        settings = terms.settings
        self.workload = Workload(space, terms.sizes[-1], settings.routing, settings.seed, export_folder=folder)
        self.tactics: dict[int, Tactic] = {}
        self.varying: set[int] = set()  # the sizes at which its output differs from run to run
        self._host_us: dict[int, tuple[float, ...]] = {}
        self._terms = terms
        self._tuner = tuner
        self._is_baseline = is_baseline
        self._meter: JournaledMeter | None = None

    @property
    def meter(self) -> JournaledMeter:
        """Its worker starts with the first answer that the journal lacks."""
        if self._meter is None:
            self._meter = self._tuner.meter(self.workload, self._terms.settings)
            self._meter.end_s = self._terms.end_s
        return self._meter

    def rest(self) -> None:
        if self._meter:
            self._meter.close()
        self._meter = None

    def start(self) -> None:
        with self._forfeiting():
            self.meter.start()

    def check(self) -> None:
        """Find what the server would run at each size, and hold that to the reference."""
        with self._forfeiting():
            for tokens in self._terms.sizes:
                if tokens not in self.tactics:
                    self.tactics[tokens] = self._checked_tactic(tokens)

    def samples_us(self, tokens: int, taken: int) -> list[float]:
        first = ROUTING_SAMPLES + MOST_ROUNDS + taken  # beyond the routings that the search and finals saw
        turns = range(first, first + ROUTING_SAMPLES)
        with self._forfeiting():
            return [self.meter.ask("sample", self.tactics[tokens], tokens, turn) for turn in turns]

    def served_us(self, tokens: int, device_us: Iterable[float]) -> list[float]:
        """Outside a graph the host prepares one call while the device runs the last, so the slower sets the pace."""
        host_us = self._host_us.get(tokens, (0.0,))
        return list(map(max, device_us, itertools.cycle(host_us)))

    def _checked_tactic(self, tokens: int) -> Tactic:
        meter = self.meter
        candidates = meter.candidates(tokens)
        tactic = candidates.default
        self._passed(lambda: meter.verify(tactic, (tokens,)), tokens)
        if candidates.doubt:
            raise self._forfeit(f"at {format_tokens(tokens)}, {candidates.doubt}", is_certain=False)
        if self._passed(lambda: meter.repeat(tactic, tokens), tokens).reason == VARIES:
            self.varying.add(tokens)
        if tokens in self._terms.eager_sizes:
            self._host_us[tokens] = self._passed(lambda: meter.host_times(tactic, tokens), tokens).samples_us
        return tactic

    def _passed(self, measure: Callable[[], Trial], tokens: int) -> Trial:
        trial = measure()
        if trial.failure and self.meter.forget_failures(tokens):  # the machine may have been repaired
            trial = measure()
        if trial.failure:
            is_certain = trial.failure is not Failure.OUT_OF_MEMORY
            raise self._forfeit(f"{trial.failure}: {trial.reason}", is_certain=is_certain)
        return trial

    @contextlib.contextmanager
    def _forfeiting(self) -> Iterator[None]:
        try:
            yield
        except MeterError as error:
            raise self._forfeit(str(error), is_certain=False) from None

    def _forfeit(self, reason: str, *, is_certain: bool) -> ForfeitError:
        return ForfeitError(reason, by_baseline=self._is_baseline, is_certain=is_certain)


class Duels:
    """One baseline against each challenger in turn. Close it to end the baseline's worker."""

    def __init__(self, baseline: Space, terms: Terms, tuner: Tuner) -> None:
        self._terms = terms
        self._sizes = terms.sizes
        self._tuner = tuner
        self._baseline = _Side(baseline, terms, tuner, is_baseline=True)

    def close(self) -> None:
        self._baseline.rest()

    def against(self, space: Space, export_folder: Path | None) -> Duel:
        """Raises `ForfeitError` or `OutOfTimeError`."""
        challenger = _Side(space, self._terms, self._tuner, is_baseline=False, folder=export_folder)
        try:
            if self._fits_beside(space):
                try:
                    return self._duel(challenger, is_together=True)
                except ForfeitError as error:  # as where the GPU admits one process at a time
                    if error.is_certain:
                        raise
            return self._duel(challenger, is_together=False)
        finally:
            challenger.rest()

    def _fits_beside(self, space: Space) -> bool:
        top_tokens = self._sizes[-1]
        first_bytes = tuning_bytes(self._baseline.workload.space, top_tokens)
        second_bytes = _CONTEXT_BYTES + space.problem.weight_bytes + tuning_bytes(space, top_tokens)
        return first_bytes + second_bytes <= self._terms.budget_bytes

    def _duel(self, challenger: _Side, *, is_together: bool) -> Duel:
        sides = self._baseline, challenger
        for side, other in (sides, sides[::-1]):
            if not is_together:
                other.rest()
            side.check()
        gains = {}
        for tokens, (baseline_us, challenger_us) in self._samples(sides, is_together=is_together).items():
            served_us = self._baseline.served_us(tokens, baseline_us)
            gains[tokens] = paired_gain(served_us, challenger.served_us(tokens, challenger_us))
        return Duel(gains, list(challenger.tactics.values()), sorted(challenger.varying - self._baseline.varying))

    def _samples(self, sides: tuple[_Side, _Side], *, is_together: bool) -> dict[int, _Samples]:
        """By size: those that the journal has, and as many more rounds as they need."""
        baseline, challenger = sides
        journal = self._tuner.journal(baseline.workload.space.problem)
        keys = {tokens: self._key(challenger, tokens) for tokens in self._sizes}
        samples = {tokens: _recalled(journal, key) for tokens, key in keys.items()}
        while unfinished := [tokens for tokens in self._sizes if len(samples[tokens][0]) < _LEAST_SAMPLES]:
            baseline.meter.require_time()  # only between rounds, or a short budget might never see one end
            sizes = unfinished[:1] if is_together else unfinished
            _time_round(sides, {tokens: samples[tokens] for tokens in sizes}, is_together=is_together)
            for tokens in sizes:
                journal.add(keys[tokens], tuple(Trial(samples_us=tuple(each)) for each in samples[tokens]))
        return samples

    def _key(self, challenger: _Side, tokens: int) -> dict[str, object]:
        own = challenger.meter.key("duel", tokens, [challenger.tactics[tokens]])
        against = self._baseline.meter.key("duel", tokens, [self._baseline.tactics[tokens]])
        return {**own, "against": against, "routings": "fresh"}  # lines without this had the search's four


def _time_round(sides: tuple[_Side, _Side], samples: dict[int, _Samples], *, is_together: bool) -> None:
    """Add to the samples of each size."""
    if is_together:  # so that no worker's start comes between two samples of a pair
        for side in sides:
            side.start()
    for index in _TURNS_TOGETHER if is_together else _TURNS:
        if not is_together:
            sides[1 - index].rest()
        for tokens, pair in samples.items():
            pair[index].extend(sides[index].samples_us(tokens, taken=len(pair[index])))


def _recalled(journal: Journal, key: dict[str, object]) -> _Samples:
    """Nothing, unless the line, which somebody may have edited, has whole rounds of both sides."""
    match [list(trial.samples_us) for trial in journal.find(key) or ()]:
        case [baseline_us, challenger_us] if len(baseline_us) == len(challenger_us) > 0:
            if len(baseline_us) % _ROUND_SAMPLES == 0 and min(baseline_us + challenger_us) > 0:
                journal.count_reuse(key)
                return baseline_us, challenger_us
    return [], []
