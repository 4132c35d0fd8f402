"""Duels: two of an engine's layers, each in a worker of its own, timed in turns so that drift hits both alike."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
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
from moe_autotune.tuning.journaled_meter import VARIES, JournaledMeter, MeterError
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tuner import Tuner

_BLOCKS_TOGETHER = 8  # each times a few fresh routings, on both sides
_BLOCKS_APART = 4  # fewer, because each change of sides then starts a worker
_CONTEXT_BYTES = GIB  # CUDA's own, in the second worker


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
            cluster, journal = self._tuner.cluster, self._tuner.journal(self.workload.space.problem)
            limit_s = self._terms.settings.trial_limit_s
            self._meter = JournaledMeter(cluster.slots[0], self.workload, journal, limit_s, cluster.cpu_threads)
            self._meter.end_s = self._terms.end_s
        return self._meter

    def rest(self) -> None:
        if self._meter:
            self._meter.close()
        self._meter = None

    def check(self) -> None:
        """Find what the server would run at each size, and hold that to the reference."""
        for tokens in self._terms.sizes:
            if tokens in self.tactics:
                continue
            try:
                self.tactics[tokens] = self._checked_tactic(tokens)
            except MeterError as error:
                raise self._forfeit(str(error), is_certain=False) from None

    def samples_us(self, tokens: int, block: int) -> list[float]:
        first = ROUTING_SAMPLES + MOST_ROUNDS + block * ROUTING_SAMPLES  # beyond those that the search and finals saw
        self.meter.require_time()
        try:
            turns = range(first, first + ROUTING_SAMPLES)
            return [self.meter.ask("sample", self.tactics[tokens], tokens, turn) for turn in turns]
        except MeterError as error:
            raise self._forfeit(str(error), is_certain=False) from None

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
        journal = self._tuner.journal(self._baseline.workload.space.problem)
        keys = {tokens: self._key(challenger, tokens) for tokens in self._sizes}
        pairs = {tokens: journal.find(key) or () for tokens, key in keys.items()}
        if _are_whole(list(pairs.values())):
            for key in keys.values():
                journal.count_reuse(key)
        else:
            pairs = self._time(sides, is_together=is_together)
            for tokens, pair in pairs.items():
                journal.add(keys[tokens], pair)
        gains = {}
        for tokens, (baseline_trial, challenger_trial) in pairs.items():
            baseline_us = self._baseline.served_us(tokens, baseline_trial.samples_us)
            gains[tokens] = paired_gain(baseline_us, challenger.served_us(tokens, challenger_trial.samples_us))
        return Duel(gains, list(challenger.tactics.values()), sorted(challenger.varying - self._baseline.varying))

    def _time(self, sides: tuple[_Side, _Side], *, is_together: bool) -> dict[int, tuple[Trial, ...]]:
        """Each side's samples, by size. Those of equal index had the same routing, and were taken close together."""
        samples_us: dict[tuple[int, int], list[float]] = defaultdict(list)
        for index, tokens in turns(self._sizes, is_together=is_together):
            if not is_together:
                sides[1 - index].rest()
            block = len(samples_us[index, tokens]) // ROUTING_SAMPLES
            samples_us[index, tokens] += sides[index].samples_us(tokens, block)
        trials = {key: Trial(samples_us=tuple(values)) for key, values in samples_us.items()}
        return {tokens: (trials[0, tokens], trials[1, tokens]) for tokens in self._sizes}

    def _key(self, challenger: _Side, tokens: int) -> dict[str, object]:
        own = challenger.meter.key("duel", tokens, [challenger.tactics[tokens]])
        against = self._baseline.meter.key("duel", tokens, [self._baseline.tactics[tokens]])
        return {**own, "against": against, "routings": "fresh"}  # lines without this had the search's four


def turns(sizes: Sequence[int], *, is_together: bool) -> list[tuple[int, int]]:
    """Which side, 0 or 1, is timed at which size, in order. They lead in turn, which cancels a steady drift."""
    blocks = _BLOCKS_TOGETHER if is_together else _BLOCKS_APART
    order = [side for block in range(blocks) for side in ((0, 1) if block % 2 else (1, 0))]
    if is_together:
        return [(side, tokens) for tokens in sizes for side in order]
    return [(side, tokens) for side in order for tokens in sizes]


def _are_whole(lines: list[tuple[Trial, ...]]) -> bool:
    """Whether the journal, which somebody may have edited, has equally many samples for every side and size."""
    samples = [trial.samples_us for line in lines for trial in line]
    if any(len(line) != 2 for line in lines) or len(set(map(len, samples))) != 1:
        return False
    return all(each and min(each) > 0 for each in samples)
