"""Compares a sweep with an earlier one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from moe_autotune.cache.migrations import sweep_1_samples
from moe_autotune.core.faster import VETO, Gain, median_doubt
from moe_autotune.core.units import format_latency
from moe_autotune.report.sweep_results import SweepRow

_MOST_HIDDEN = 1.25  # a case passes only if its timings rule out a slowdown of this much


@dataclass(frozen=True)
class Drift:
    compared: int
    regressions: tuple[str, ...]
    improvements: tuple[str, ...]
    unmatched: int  # cases that ran in the baseline and are not in this sweep
    too_noisy: tuple[str, ...]  # neither a pass nor a regression


def compare(rows: Iterable[SweepRow], baseline: Iterable[SweepRow]) -> Drift:
    """A case regresses if it is slower beyond the uncertainty of both medians, or no longer runs."""
    before = {row.case: row for row in baseline if row.latency_us}
    pairs = [(before[row.case], row) for row in rows if row.case in before]
    regressions, improvements, too_noisy = [], [], []
    for old, new in pairs:
        if not (old.latency_us and new.latency_us):
            regressions.append(f"{new.case}: no longer runs ({new.reason})")
            continue
        gain = Gain(old.latency_us, new.latency_us, math.hypot(_uncertainty(old), _uncertainty(new)))
        ratio, least, most = 1 / gain.ratio, 1 / gain.most, 1 / gain.least
        line = (
            f"{new.case}: {format_latency(old.latency_us)} to {format_latency(new.latency_us)} "
            f"({ratio - 1:+.0%}; the timings allow {least - 1:+.0%} to {most - 1:+.0%})"
        )
        if gain.is_slower(VETO):  # clocks move whole runs by a few percent, which no spread within a run shows
            regressions.append(line)
        elif gain.is_faster(VETO):
            improvements.append(line)
        elif most > _MOST_HIDDEN:
            too_noisy.append(line)
    unmatched = len(before) - len(pairs)
    return Drift(len(pairs), tuple(regressions), tuple(improvements), unmatched, tuple(too_noisy))


def _uncertainty(row: SweepRow) -> float:
    latency_us = row.latency_us or 1
    samples = row.samples or sweep_1_samples(latency_us, row.default_latency_us)
    return median_doubt(latency_us, row.spread_us or 0, samples)
