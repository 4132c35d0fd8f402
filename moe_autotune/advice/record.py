"""The advice as data: what `--json` prints, and what is kept beside the caches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import NOT_RECORDED, from_record, to_record
from moe_autotune.core.stored_format import StoredFormat

ADVICE_SUFFIX = ".advice.json"
FORMAT = StoredFormat("moe-autotune advice", 2, "advice", "Run `moe-autotune tune` again.")


class Phase(StrEnum):
    DECODE = "decode"
    PREFILL = "prefill"


class Status(StrEnum):
    BASELINE = "baseline"
    FASTER = "faster"  # beyond the noise, and nowhere clearly slower
    MIXED = "mixed"  # faster at some sizes, but slower at others or too costly in KV cache
    SAME = "same"
    SLOWER = "slower"
    TIMED = "timed"  # with no baseline to set it against
    BARRED = "barred"  # timed, but not to be advised
    WITHDRAWN = "withdrawn"  # faster here, but in `bench` the whole server was the worse for it
    NOT_TIMED = "not_timed"
    REFUSED = "refused"  # by the engine, for this job


class Decision(StrEnum):
    CHANGE = "change"
    KEEP = "keep"
    UNKNOWN = "unknown"  # the baseline could not be timed, or the comparison was cut short


@dataclass(frozen=True)
class Size:
    tokens: int  # that reach the layer in one step
    phase: Phase
    matters: bool = True  # to the choice. The others are only recorded.
    is_shown: bool = True  # in the tables, which have no room for every bucket


@dataclass(frozen=True, kw_only=True)
class Timing:
    tokens: int
    phase: Phase
    layer_us: float
    step_us: float  # all of the model's MoE layers, and nothing else
    baseline_layer_us: float | None = None  # as it was timed beside this kernel
    gain: float | None = None


@dataclass(frozen=True, kw_only=True)
class Row:
    """One way to serve the layer."""

    label: str
    kernel: str  # as the engine's kernel flag calls it
    status: Status
    reason: str = ""
    backend: str | None = None  # ours, whose results it is served with
    classes: tuple[str, ...] = ()  # the engine's that ran
    is_retimed: bool = False  # in turns with the baseline
    gain: float | None = None  # over the sizes that matter
    timings: tuple[Timing, ...] = ()
    verdict: str | None = None  # of the plan with these settings
    kv_cache_tokens: int | None = None
    kv_cache_change_tokens: int | None = None
    kv_cache_change_bytes: int | None = None  # on each GPU
    kv_cache_loss: float = 0.0  # as a share of the baseline's
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """For a script, a manifest or a Compose file. Each part is None where there is none."""

    patch: str | None = None
    patch_command: str | None = None
    verify_command: str | None = None  # for that file, once it is patched
    config_map: str | None = None  # a manifest of the folder's files


@dataclass(frozen=True, kw_only=True, repr=False)
class Advice:
    """Of its members, only `decision`, `command`, `whole_command`, `to_dict` and `str` are public."""

    decision: Decision
    summary: str
    command: str | None  # to serve with, less the values that we do not read; None if we have no such line
    whole_command: str | None = field(default=None, compare=False, metadata=NOT_RECORDED)  # with them
    verify_command: str | None
    advised: Row | None
    export: str | None  # with only what the advised server reads, if that is anything
    shipment: Shipment | None = None
    model: str
    engine: str
    problem: Problem
    measured_with: Environment
    moe_layers: int
    sizes: tuple[Size, ...]
    kernels: tuple[Row, ...]  # the baseline first
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `tune --json` prints under `advice`."""
        return to_record(self)

    def __str__(self) -> str:
        """What `tune` prints last."""
        from moe_autotune.advice.report import advice_text

        return advice_text(self)

    def save(self, path: Path) -> None:
        FORMAT.save(path, self.to_dict())

    @classmethod
    def load(cls, path: Path) -> "Advice":
        """Raises `CacheError`, naming the file."""
        with FORMAT.reading(path) as record:
            advice = from_record(cls, record)
            if not advice.kernels:
                raise InputError("it lists no kernels")
        return advice
