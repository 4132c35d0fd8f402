"""What a server's log says of one start. Of its text, this holds only the settings that we read and one error."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from moe_autotune.server.change import Change


class Outcome(StrEnum):
    STARTED = "started"
    FAILED = "failed"
    UNFINISHED = "unfinished"


class Cause(StrEnum):
    """The kinds of a plan's reasons, and one for a failure that is not ours to explain."""

    REFUSED = "refused"
    WEIGHTS = "weights"
    WORKSPACE = "workspace"
    KV_CACHE = "kv_cache"
    OTHER = "other"


class Phase(StrEnum):
    """In the order of a start."""

    UNKNOWN = "unknown"  # in a log that was cut
    SETTINGS = "settings"
    DEVICES = "devices"
    WEIGHTS = "weights"
    PROFILE_RUN = "profile_run"
    KV_CACHE = "kv_cache"
    WARM_UP = "warm_up"
    AUTOTUNE = "autotune"
    GRAPHS = "graphs"
    SERVING = "serving"

    @property
    def words(self) -> str:
        return _PHASE_WORDS[self]


_PHASE_WORDS = {
    Phase.UNKNOWN: "at a point that the log does not show",
    Phase.SETTINGS: "while checking its settings",
    Phase.DEVICES: "while setting up its GPUs",
    Phase.WEIGHTS: "while loading the weights",
    Phase.PROFILE_RUN: "in the profile run",
    Phase.KV_CACHE: "while making the KV cache",
    Phase.WARM_UP: "in the warm-up",
    Phase.AUTOTUNE: "in FlashInfer's tuner",
    Phase.GRAPHS: "while capturing CUDA graphs",
    Phase.SERVING: "while serving",
}


class Tuning(StrEnum):
    """Where the MoE kernel's settings came from."""

    PLUGIN = "plugin"  # ours
    TABLE = "table"  # in a folder that the server was given
    BUNDLED_TABLE = "bundled_table"
    ENTRIES = "entries"  # an export's, for FlashInfer's tuner
    TUNER = "tuner"  # FlashInfer's, now or in an earlier start
    DEFAULTS = "defaults"


class Limit(NamedTuple):
    """A bound on one setting, within which the engine's own error says that it would go on."""

    setting: str
    value: float
    is_most: bool = True


@dataclass(frozen=True, kw_only=True)
class Failure:
    cause: Cause
    phase: Phase
    explanation: str  # one sentence, with no text of the log
    line: str  # cleared of what looks like a secret. Show it, and store it nowhere.
    limit: Limit | None = None
    change: Change | None = None  # the usual cure, where that is none of our settings
    asked_bytes: int = 0  # of the allocation that failed
    short_bytes: int = 0  # by how much it missed
    is_after_cache: bool = False  # whether the KV cache had taken its memory
    is_in_experts: bool = False  # whether it was raised inside the MoE layer

    def agrees_with(self, refusal: str) -> bool:
        """Whether one that a plan finds is this refusal. Those with a cure of their own are none of ours."""
        may_be_ours = self.cause is Cause.REFUSED and not (self.limit or self.change)
        return may_be_ours and not _subjects(self.line).isdisjoint(_subjects(refusal))


def _subjects(text: str) -> set[str]:
    """The numbers and the names of code in a sentence, such as 128, fp8 and moe_backend."""
    plain = text.lower().replace("-", "_").replace(",", "")
    words = re.findall(r"[a-z\d]+(?:[_.][a-z\d]+)*", plain)
    return {word for word in words if not word.isalpha()}


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Sizes are per GPU, on the rank that has least to spare."""

    kernel: str | None  # as the engine's kernel flag calls it, or else as logged
    weights_bytes: int | None
    kv_cache_bytes: int | None  # it may be negative
    kv_cache_tokens: int | None
    is_cache_estimate: bool = False  # whether the warm-up had still to take its part of that size


@dataclass(frozen=True, kw_only=True)
class StartLog(Figures):
    """What the log does not say is None."""

    engine: str
    version: str | None
    likely_version: str | None  # where it gives none, by the names of its arguments
    settings: Mapping[str, Any]  # those that we read, by the engine's names for them
    unread: tuple[str, ...]  # the names of its other arguments that were given
    has_all_settings: bool  # False where the line of arguments is missing or cut
    failure: Failure | None  # of the start, or else the first one while serving
    phase: Phase  # the last that it reached
    gpu_name: str | None
    gpu_bytes: int | None
    has_dummy_weights: bool
    tuning: Tuning | None
    # The variables that it shows at work, ours and the one for tables, each with the files that it names.
    loaded: Mapping[str, tuple[str, ...]]
    missing_tables: tuple[str, ...]  # the names of those that the engine looked for in vain
    plugin_warnings: tuple[str, ...]  # cleared as `Failure.line` is

    @property
    def is_started(self) -> bool:
        return self.phase is Phase.SERVING

    @property
    def outcome(self) -> Outcome:
        return Outcome.STARTED if self.is_started else Outcome.FAILED if self.failure else Outcome.UNFINISHED

    @property
    def cause(self) -> Cause | None:
        return self.failure.cause if self.failure and not self.is_started else None

    @property
    def summary(self) -> str:
        """Lines to follow an error of ours, which keeps the log from being planned."""
        return f"\nThe log shows that {self.failure.explanation}\n> {self.failure.line}" if self.failure else ""
