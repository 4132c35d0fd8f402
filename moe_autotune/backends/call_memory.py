"""What a stock engine allocates for one call of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem

if TYPE_CHECKING:
    from moe_autotune.backends.space import Space


@dataclass(frozen=True)
class CallMemory:
    name: str
    problem: Problem
    device: Device
    workspace_bytes: Callable[[int], int] = field(compare=False)  # by the call's tokens
    workspace_tensors: int = 1  # how many allocations make that up
    space: "Space | None" = None  # of our backend for the kernel; without one, the figures are estimates

    def hidden_bytes(self, tokens: int) -> int:
        """The size of the output, and of the input before that is quantized."""
        return tokens * self.problem.hidden_size * self.problem.hidden_item_bytes

    def quantized_input_bytes(self, tokens: int) -> list[int]:
        """The quantized input and its scales, where `workspace_bytes` leaves them out."""
        return []

    def transient_bytes(self, tokens: int) -> int:
        return self.space.transient_bytes(tokens) if self.space else 0

    def tuner_bytes(self, cap: int) -> int:
        """What the engine's own tuner keeps allocated after tuning up to `cap` tokens."""
        return 0

    def tuner_peak_bytes(self, cap: int) -> int:
        """The most that the engine's own tuner holds at once while tuning up to `cap` tokens."""
        return 0
