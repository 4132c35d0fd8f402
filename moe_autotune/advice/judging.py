"""What the timings say: how much faster a kernel is, and whether that is beyond the noise."""

import statistics
from collections.abc import Mapping, Sequence

from moe_autotune.advice.record import Phase, Row, Size, Status
from moe_autotune.tuning.duel import Pair
from moe_autotune.tuning.finals import LEAST_GAIN, beats

WORTHWHILE_GAIN = 1.02  # less is no reason to change a server, however steady the timings


def overall(ratios: Mapping[int, float], sizes: Sequence[Size]) -> float:
    """The geometric mean over the sizes, with decode and prefill counting alike."""
    phases = [[ratios[size.tokens] for size in sizes if size.phase is phase] for phase in Phase]
    return statistics.geometric_mean(statistics.geometric_mean(each) for each in phases if each)


def gains(pairs: Mapping[int, Pair]) -> dict[int, float]:
    return {tokens: pair.baseline.latency_us / pair.challenger.latency_us for tokens, pair in pairs.items()}


def judge(pairs: Mapping[int, Pair], sizes: Sequence[Size]) -> Status:
    """Over those sizes. A gain in one phase does not excuse a loss in the other, which some server would feel."""
    phases = [[size for size in sizes if size.phase is phase] for phase in Phase]
    by_phase = {_compare(pairs, each) for each in phases if each}
    if {Status.FASTER, Status.SLOWER} <= by_phase:
        return Status.MIXED
    return Status.SLOWER if Status.SLOWER in by_phase else _compare(pairs, sizes)


def best(rows: Sequence[Row]) -> Row | None:
    """Of the faster ones. A tie goes to the larger KV cache, and then to the fewer settings."""
    faster = [row for row in rows if row.status is Status.FASTER]
    most_gain = max((row.gain or 0 for row in faster), default=0)
    tied = [row for row in faster if (row.gain or 0) * LEAST_GAIN >= most_gain]

    def merit(row: Row) -> tuple[int, int, float]:
        return row.kv_cache_change_bytes or 0, -len(row.environment), row.gain or 0

    return max(tied, key=merit, default=None)


def _compare(pairs: Mapping[int, Pair], sizes: Sequence[Size]) -> Status:
    rounds = len(pairs[sizes[0].tokens].baseline.samples_us)
    baseline_us, challenger_us = [], []
    for turn in range(rounds):
        baseline_us.append(overall({tokens: pair.baseline.samples_us[turn] for tokens, pair in pairs.items()}, sizes))
        challenger_us.append(
            overall({tokens: pair.challenger.samples_us[turn] for tokens, pair in pairs.items()}, sizes)
        )
    gain = overall(gains(pairs), sizes)
    if gain >= WORTHWHILE_GAIN and beats(challenger_us, baseline_us):
        return Status.FASTER
    if gain * WORTHWHILE_GAIN <= 1 and beats(baseline_us, challenger_us):
        return Status.SLOWER
    return Status.SAME
