"""What one backend's tuning found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from moe_autotune.core.records import RECORDED_IF_SET
from moe_autotune.core.tactic import Params

_CUT_SHORT = "cut_short"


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
    routing_us: tuple[float, ...] = field(default=(), metadata=RECORDED_IF_SET)  # on each of the finals' routings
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

    @property
    def cut_short(self) -> frozenset[int]:
        """The buckets whose search stopped early, so that their winners may not be the best."""
        listed = self.settings.get(_CUT_SHORT, "").split()
        return frozenset(tokens for tokens in self.buckets if str(tokens) in listed)

    def with_cut_short(self, buckets: Iterable[int]) -> "BackendResult":
        """The same results, with exactly these buckets marked as cut short."""
        settings = {name: value for name, value in self.settings.items() if name != _CUT_SHORT}
        if listed := " ".join(map(str, sorted(set(buckets)))):
            settings[_CUT_SHORT] = listed
        return replace(self, settings=settings)
