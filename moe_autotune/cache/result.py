"""What one backend's tuning found."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moe_autotune.records import RECORDED_IF_SET
from moe_autotune.tactic import Params


@dataclass(frozen=True, kw_only=True)
class Winner:
    """The tactic for batches above the bucket before, up to `tokens`."""

    tokens: int
    params: Params
    latency_us: float
    spread_us: float = 0.0  # the standard deviation of the samples, estimated robustly
    default_params: Params
    default_latency_us: float
    roofline_us: float | None = None  # at the device's measured bandwidth and GEMM rate
    workspace_bytes: int = 0  # estimated
    peak_bytes: int | None = None  # measured
    tuner_entries: str = field(default="", metadata=RECORDED_IF_SET)  # these two are as in `Candidates`
    doubt: str = field(default="", metadata=RECORDED_IF_SET)

    @property
    def gain(self) -> float:
        return self.default_latency_us / self.latency_us


@dataclass(frozen=True)
class Rejection:
    """A tactic that was tried and may not win."""

    tokens: int
    params: Params
    reason: str  # the kind of failure, a colon, and what happened

    @property
    def discredits(self) -> bool:
        """Whether it counts against the tactic in other buckets too."""
        return not self.reason.startswith(("pruned", "out of memory"))


@dataclass(frozen=True, kw_only=True)
class BackendResult:
    """What one backend's tuning found."""

    winners: tuple[Winner, ...]
    piece_tokens: int  # larger batches run in pieces
    limited_by: str = "tune_max_num_tokens"  # why the buckets end where they do
    settings: Mapping[str, str] = field(default_factory=dict)  # how it was tuned: routing, effort, seed
    rejections: tuple[Rejection, ...] = ()

    @property
    def buckets(self) -> tuple[int, ...]:
        return tuple(winner.tokens for winner in self.winners)
