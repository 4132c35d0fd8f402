"""A step of the self-test, and its result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    """What a check that passed has to report. A check fails by raising, and skips with `UnavailableError`."""

    detail: str
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    name: str
    check: Callable[[], Finding]  # pickled, and called in a process of its own
    skipped: str | None = None  # why it cannot run here, where that is known beforehand
    limit_s: float = 90.0
    builds_library: bool = False  # a first build may outlast any limit, which is no failure


@dataclass(frozen=True)
class StepResult:
    name: str
    status: str  # passed, failed or skipped
    detail: str
    duration_s: float = 0.0
    figures: Mapping[str, Any] = field(default_factory=dict)
