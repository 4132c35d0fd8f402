"""What "faster" means. The finals, the advice, the plugins, sweeps and `bench` all decide by this module."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

TIE = 1.01  # closer than this, two times count as equal
WORTHWHILE = 1.02  # less is no reason to change a server, however steady the timings
VETO = 1.05  # taking this much longer at one size rules a change out, whatever it gains at the others

_MEDIAN_OVER_MEAN = 1.2533  # of their standard errors, for normal noise
_STUDENT_T = {2: 12.71, 3: 4.30}  # by the number of samples, for a 95% interval
_MOST_DOUBT = 50.0  # keeps the exponential finite


@dataclass(frozen=True)
class Gain:
    """Two times for the same work, and how well their ratio is known."""

    baseline_us: float
    challenger_us: float
    doubt: float = 0.0  # half of a 95% interval for the logarithm of the ratio

    @property
    def ratio(self) -> float:
        """Above 1 where the challenger is faster."""
        return self.baseline_us / self.challenger_us

    @property
    def least(self) -> float:
        return self.ratio / math.exp(min(self.doubt, _MOST_DOUBT))

    @property
    def most(self) -> float:
        return self.ratio * math.exp(min(self.doubt, _MOST_DOUBT))

    def is_faster(self, margin: float = TIE) -> bool:
        """By that margin, and surely by half of it: among many challengers, one is always lucky."""
        return self.ratio >= margin and self.least > math.sqrt(margin)

    def is_slower(self, margin: float = TIE) -> bool:
        """By that margin, and beyond the noise."""
        return self.ratio * margin <= 1 and self.most < 1

    @property
    def is_vetoed(self) -> bool:
        """Noise is no excuse here: it is the change that must be shown to be safe."""
        return self.ratio * VETO <= 1

    @property
    def is_surely_vetoed(self) -> bool:
        """Even at the best end of its interval."""
        return self.most * VETO <= 1


def paired_gain(baseline_us: Sequence[float], challenger_us: Sequence[float]) -> Gain:
    """From timings that had the same routing at each index.

    A server's time is the mean over its routings, so one on which the challenger is slow counts in full. The noise
    is that of the pairs' ratios, in which the differences between routings cancel.
    """
    pairs = sorted(zip(baseline_us, challenger_us, strict=True), key=lambda pair: pair[0] / pair[1])
    stalls = round((len(pairs) + 1) / 16)  # on each side: one of 8 pairs, and two of 32
    kept = pairs[stalls : len(pairs) - stalls]
    logs = [math.log(baseline / challenger) for baseline, challenger in kept]
    # The pairs that were dropped still count as noise, at the nearest kept value.
    logs += [logs[0], logs[-1]] * stalls
    deviation = statistics.stdev(logs) if len(logs) > 1 else math.inf
    return Gain(
        baseline_us=statistics.fmean(baseline for baseline, _ in kept),
        challenger_us=statistics.fmean(challenger for _, challenger in kept),
        doubt=_half_interval(deviation, len(kept)),
    )


def median_doubt(latency_us: float, spread_us: float, samples: int) -> float:
    """The doubt of one median, where the samples behind it are gone. Two of these add as `math.hypot` does."""
    return _half_interval(_MEDIAN_OVER_MEAN * spread_us / latency_us, samples)


def mean_gain(gains: Sequence[Gain]) -> Gain:
    """The geometric mean of gains that were measured apart, as at several sizes."""
    return Gain(
        baseline_us=statistics.geometric_mean(gain.baseline_us for gain in gains),
        challenger_us=statistics.geometric_mean(gain.challenger_us for gain in gains),
        doubt=math.hypot(*(gain.doubt for gain in gains)) / len(gains),
    )


def _half_interval(deviation: float, count: int) -> float:
    count = max(count, 2)
    student_t = _STUDENT_T.get(count, 2 + 3.5 / (count - 1))  # near the exact value, from 4 samples up
    return student_t * deviation / math.sqrt(count)
