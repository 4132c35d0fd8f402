"""A trial: one measurement of one tactic in one bucket, or the reason that there is none."""

import statistics
from dataclasses import dataclass
from enum import StrEnum

from moe_autotune.core.errors import MoeAutotuneError


class Failure(StrEnum):
    PRUNED = "pruned"  # compiled, but spills or does not fit
    WRONG_RESULT = "wrong result"
    ERROR = "error"
    CRASH = "crash"
    HANG = "hang"
    OUT_OF_MEMORY = "out of memory"
    UNAVAILABLE = "unavailable"


class WrongResultError(MoeAutotuneError):
    """A tactic's output differs from the reference's."""


class WorkerError(MoeAutotuneError):
    """A call into a worker failed."""

    def __init__(self, failure: Failure, reason: str) -> None:
        super().__init__(failure, reason)
        self.failure, self.reason = failure, reason

    def __str__(self) -> str:
        return self.reason if self.failure is Failure.UNAVAILABLE else f"{self.failure}: {self.reason}"


@dataclass(frozen=True, kw_only=True)
class Trial:
    samples_us: tuple[float, ...] = ()
    peak_bytes: int | None = None
    failure: Failure | None = None
    reason: str = ""

    @property
    def latency_us(self) -> float:
        return round(statistics.median(self.samples_us), 4)

    @property
    def spread_us(self) -> float:
        """The standard deviation, from the median absolute deviation so that one stall does not count."""
        middle_us = statistics.median(self.samples_us)
        return round(1.4826 * statistics.median(abs(sample_us - middle_us) for sample_us in self.samples_us), 4)
