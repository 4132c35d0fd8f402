"""From the rounds to a verdict. Each start of a server is one sample, since much of the noise is between starts."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from moe_autotune.bench.record import BASELINE, Reading, Result, Turn
from moe_autotune.core.faster import TIE, WORTHWHILE, Gain, paired_gain
from moe_autotune.engines.bench import Load

LEAST_ROUNDS = 2  # one alone says nothing of the noise


class Verdict(StrEnum):
    """From the best to the worst."""

    FASTER = "faster"
    SAME = "same"
    SLOWER = "slower"
    FAILED = "failed"


class Metric(NamedTuple):
    key: str
    title: str
    unit: str
    value: Callable[[Reading], float | None]
    is_rate: bool = False  # so that more is better


THROUGHPUT = Metric("throughput", "Throughput", "output tokens/s", lambda each: each.output_tokens_per_s, is_rate=True)
METRICS = (
    THROUGHPUT,
    Metric("first_token", "Time to first token", "ms", lambda each: each.first_token_ms),
    Metric("per_token", "Time per output token", "ms", lambda each: each.per_token_ms),
)


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One metric under one load, for a side and the baseline. The values are by round."""

    load: Load
    metric: Metric
    before: tuple[float, ...]
    after: tuple[float, ...]

    @property
    def gain(self) -> Gain:
        return paired_gain(self._times(self.before), self._times(self.after))

    @property
    def ratios(self) -> list[float]:
        """Each round's own gain."""
        return [old / new for old, new in zip(self._times(self.before), self._times(self.after), strict=True)]

    def _times(self, values: Sequence[float]) -> list[float]:
        return [1 / value if self.metric.is_rate else value for value in values]


@dataclass(frozen=True, kw_only=True)
class Judgement:
    side: int
    verdict: Verdict
    figures: tuple[Figure, ...] = ()
    gain: Gain | None = None  # in throughput, as the geometric mean over the loads
    loss: Figure | None = None  # what makes it slower, or keeps it from being faster


def judge_all(result: Result) -> list[Judgement]:
    """Every side but the baseline, the best first. Empty until a round has ended."""
    judgements = []
    for index, side in enumerate(result.sides):
        if index != BASELINE and (side.failure or result.pairs(index)):
            judgements.append(judge(result, index))
    return sorted(judgements, key=_rank)


def has_interval(gain: Gain) -> bool:
    """Not after one round."""
    return math.isfinite(gain.doubt)


def judge(result: Result, side: int) -> Judgement:
    """A gain under one load does not excuse a loss under another, which some user would feel."""
    if result.sides[side].failure:
        return Judgement(side=side, verdict=Verdict.FAILED)
    pairs = result.pairs(side)
    figures = tuple(_figures(result.loads, pairs))
    # A start's luck is common to its loads, so they are combined before the noise is estimated.
    gain = paired_gain([_mean_time(before) for before, _ in pairs], [_mean_time(after) for _, after in pairs])
    worst_first = sorted(figures, key=lambda figure: figure.gain.ratio)
    loss = next(filter(_is_sure_loss, worst_first), None)
    if loss or gain.is_slower(TIE):
        return Judgement(side=side, verdict=Verdict.SLOWER, figures=figures, gain=gain, loss=loss)
    if not gain.is_faster(TIE):
        return Judgement(side=side, verdict=Verdict.SAME, figures=figures, gain=gain)
    loss = next((each for each in worst_first if each.metric is THROUGHPUT and each.gain.is_vetoed), None)
    return Judgement(side=side, verdict=Verdict.SAME if loss else Verdict.FASTER, figures=figures, gain=gain, loss=loss)


def _rank(judgement: Judgement) -> tuple[int, float]:
    return list(Verdict).index(judgement.verdict), -judgement.gain.ratio if judgement.gain else 0


def _is_sure_loss(figure: Figure) -> bool:
    """The latencies are many and noisy, and a scheduler trades one for the other, so they must lose by more."""
    return figure.gain.is_slower(WORTHWHILE) if figure.metric is THROUGHPUT else figure.gain.is_surely_vetoed


def _mean_time(turn: Turn) -> float:
    return 1 / statistics.geometric_mean(reading.output_tokens_per_s for reading in turn.readings)


def _figures(loads: Sequence[Load], pairs: Sequence[tuple[Turn, Turn]]) -> Iterator[Figure]:
    for index, load in enumerate(loads):
        for metric in METRICS:
            values = [[metric.value(turn.readings[index]) for turn in pair] for pair in pairs]
            if known := [(before, after) for before, after in values if before and after]:
                before, after = zip(*known, strict=True)
                yield Figure(load=load, metric=metric, before=before, after=after)
