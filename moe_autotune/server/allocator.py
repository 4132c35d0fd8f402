"""PyTorch's caching allocator: its options, and the room that it needs beyond the tensors themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.core.units import MIB, round_up

SEGMENT_BYTES = 2 * MIB  # a large tensor's segment is rounded up to this
# An expandable segment may waste a 20 MiB page at each end. Otherwise, tensors of 1 to 10 MiB take 20 MiB segments.
_SLACK_BYTES = 40 * MIB
# Under a split limit, small tensors stay out of an expandable segment's freed ranges, and map pages of their own.
_STRAY_PAGES_BYTES = 120 * MIB
LEAST_SPLIT_MIB = 20  # PyTorch refuses a lower max_split_size_mb

# These change how much memory is reserved, or how much may be.
_UNMODELLED = (
    *("roundup_power2_divisions", "large_segment_size_mb"),
    *("max_non_split_rounding_mb", "per_process_memory_fraction"),
)


class Allocation(NamedTuple):
    size_bytes: int
    tensors: int = 1  # the most that it is divided into
    is_kept: bool = False  # allocated once, and not by every call


@dataclass(frozen=True)
class AllocatorOptions:
    """What the allocator's variable holds besides `expandable_segments`, which has a flag of its own."""

    pairs: tuple[tuple[str, str], ...] = ()
    variable: str | None = field(default=None, compare=False)  # the name that it was given under, if it was

    @property
    def is_native(self) -> bool:
        """Whether PyTorch's own allocator runs. CUDA's ignores both expandable segments and the split limit."""
        return dict(self.pairs).get("backend", "native") == "native"

    @property
    def max_split_bytes(self) -> int | None:
        """The size from which a cached segment is never split."""
        size_mib = dict(self.pairs).get("max_split_size_mb")
        return int(size_mib) * MIB if size_mib and self.is_native else None

    @property
    def unmodelled(self) -> list[str]:
        """The options that bear on memory in a way that the plan leaves out."""
        names = [name for name, _ in self.pairs if name in _UNMODELLED]
        return names if self.is_native else ["backend", *names]

    def with_max_split(self, size_mib: int) -> "AllocatorOptions":
        pairs = {**dict(self.pairs), "max_split_size_mb": str(size_mib)}
        return replace(self, pairs=tuple(pairs.items()))

    def variables(self, expandable_segments: bool) -> dict[str, str]:
        """The whole variable."""
        options = [f"{name}:{value}" for name, value in self.pairs]
        if expandable_segments:
            options.append("expandable_segments:True")
        return {self.variable or ALLOCATOR_VARIABLES[0]: ",".join(options)}


@dataclass(frozen=True)
class Allocator:
    """The room that calls need under one configuration. `tests/rehearsal` holds these rules to the real allocator."""

    expandable_segments: bool
    max_split_bytes: int | None

    def least_bytes(self, workspace: Allocation, tensors: Sequence[Allocation]) -> int:
        """The room for one call."""
        sizes = [each.size_bytes for each in (workspace, *tensors)]
        if self.expandable_segments:
            return sum(sizes) + _SLACK_BYTES
        return sum(round_up(size, SEGMENT_BYTES) for size in sizes)

    def enough_bytes(self, workspace: Allocation, tensors: Sequence[Allocation]) -> int:
        """The room for call after call, with small tensors made and kept in between."""
        least_bytes = self.least_bytes(workspace, tensors)
        if self.expandable_segments:
            return least_bytes + (_STRAY_PAGES_BYTES if self.max_split_bytes else 0)
        tensor_bytes = sum(map(self._pinned_bytes, tensors))
        # Batches of varying size pin the tensors' segments more than once. A large pinned workspace has room for them.
        return least_bytes + tensor_bytes + max(self._pinned_bytes(workspace), tensor_bytes) + _SLACK_BYTES

    def _pinned_bytes(self, allocation: Allocation) -> int:
        """A small tensor that is carved from a freed segment keeps all of it reserved, so a call needs a second.

        Under a split limit only smaller segments are carved, but any tensor leaves one of those in a smaller batch.
        """
        if allocation.is_kept:
            return 0
        segment_bytes = round_up(allocation.size_bytes, SEGMENT_BYTES)
        if self.max_split_bytes is None:
            return segment_bytes
        return min(segment_bytes, allocation.tensors * self.max_split_bytes)
