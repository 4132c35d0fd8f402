"""A benchmark's measurements as data. The verdict follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from moe_autotune.core.environment import Environment
from moe_autotune.engines.bench import Load

BASELINE = 0  # its place among the sides


class Subject(StrEnum):
    """What is set against the baseline."""

    ADVICE = "advice"
    WORKSPACE = "workspace"
    KERNELS = "kernels"


@dataclass(frozen=True, kw_only=True)
class Side:
    """One way to start the server: the user's command, with these changes."""

    label: str
    flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    kernel: str | None = None  # that its log must name, if it names any
    failure: str | None = None  # why it could not be measured, to follow "it". It quotes nothing of the log.
    has_crashed: bool = False  # by its own log, in a round in which the baseline ran


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the engine's client reports for one load. The times are means over its requests."""

    output_tokens_per_s: float
    first_token_ms: float
    per_token_ms: float | None  # None where requests have one output token


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """Of two servers' greedy answers to the same prompts."""

    prompts: int
    identical: int
    shared: float  # the mean share of an answer that comes before the first difference


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One start of one side."""

    side: int
    start_s: float
    readings: tuple[Reading, ...]  # one for each load
    kv_cache_tokens: int | None = None  # this and the next three are from its log
    kernel: str | None = None
    loaded: tuple[str, ...] = ()  # the side's variables that were seen at work
    has_dummy_weights: bool = False
    agreement: Agreement | None = None  # with the baseline in this round; for the baseline, with its last start


@dataclass(frozen=True, kw_only=True)
class Result:
    subject: Subject
    engine: str
    model: str
    command: str  # the user's, less the values that we do not read
    measured_with: Environment
    loads: tuple[Load, ...]
    sides: tuple[Side, ...]
    rounds_wanted: int
    rounds: tuple[tuple[Turn, ...], ...] = ()  # each in the order in which it ran
    notes: tuple[str, ...] = ()

    @property
    def is_made_up(self) -> bool:
        """A stand-in for a GPU says so in its name."""
        return "made-up" in self.measured_with.device.name

    @property
    def live_sides(self) -> list[int]:
        return [index for index, side in enumerate(self.sides) if not side.failure]

    def turns(self, side: int) -> list[Turn]:
        return [turn for each in self.rounds for turn in each if turn.side == side]

    def pairs(self, side: int) -> list[tuple[Turn, Turn]]:
        """The baseline's turn and that side's, for each round that has both."""
        rounds = [{turn.side: turn for turn in each} for each in self.rounds]
        return [(turns[BASELINE], turns[side]) for turns in rounds if BASELINE in turns and side in turns]
