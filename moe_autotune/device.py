"""A device, described without touching it."""

from dataclasses import dataclass

from moe_autotune.units import KIB

# Shared memory that one block may opt in to, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU, or with `arch` 0 a CPU."""

    name: str  # as the driver reports it, such as "NVIDIA H100 80GB HBM3"
    arch: int = 0  # compute capability: 90 is sm_90
    sm_count: int = 0
    memory_bytes: int = 0
    has_bf16_arithmetic: bool = False  # said of CPUs only

    @property
    def kind(self) -> str:
        """Its device type in torch."""
        return "cuda" if self.arch else "cpu"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block can use."""
        return _SHARED_KIB.get(self.arch, 99) * KIB
