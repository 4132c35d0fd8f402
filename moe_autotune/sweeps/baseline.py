"""Compares a sweep with an earlier one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from moe_autotune.report.sweep_results import Row
from moe_autotune.units import format_latency

_LEAST_CHANGE = 0.05  # clocks and temperature move whole runs by a few percent, which no spread within a run shows
_SPREADS = 2.0


@dataclass(frozen=True)
class Comparison:
    compared: int
    regressions: tuple[str, ...]
    improvements: tuple[str, ...]
    unmatched: int  # cases that ran in the baseline and are not in this sweep


def compare(rows: Iterable[Row], baseline: Iterable[Row]) -> Comparison:
    """A case regresses if it is slower beyond the noise of both runs, or no longer runs."""
    before = {row.case: row for row in baseline if row.latency_us}
    pairs = [(before[row.case], row) for row in rows if row.case in before]
    regressions: list[str] = []
    improvements: list[str] = []
    for old, new in pairs:
        if not (old.latency_us and new.latency_us):
            regressions.append(f"{new.case}: no longer runs ({new.reason})")
            continue
        noise_us = max(_LEAST_CHANGE * old.latency_us, _SPREADS * math.hypot(old.spread_us or 0, new.spread_us or 0))
        if abs(change_us := new.latency_us - old.latency_us) > noise_us:
            (regressions if change_us > 0 else improvements).append(
                f"{new.case}: {format_latency(old.latency_us)} to {format_latency(new.latency_us)} "
                f"({change_us / old.latency_us:+.0%}; the noise is {noise_us / old.latency_us:.0%})"
            )
    return Comparison(len(pairs), tuple(regressions), tuple(improvements), len(before) - len(pairs))
