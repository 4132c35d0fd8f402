"""A device, described without touching it."""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from moe_autotune.core.formats import Precision
from moe_autotune.core.records import NOT_RECORDED
from moe_autotune.core.units import KIB

# Shared memory that one block may opt in to, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


class Family(Enum):
    """The kinds of device that run different kernels, each by its lowest compute capability."""

    CPU = 0
    BEFORE_AMPERE = 1
    AMPERE = 80
    ADA = 89
    HOPPER = 90
    BLACKWELL = 100  # the data-centre parts
    RTX_BLACKWELL = 120  # GeForce, RTX PRO and DGX Spark


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU, or with `arch` 0 a CPU."""

    name: str  # as the driver reports it, such as "NVIDIA H100 80GB HBM3"
    arch: int = 0  # compute capability: 90 is sm_90
    sm_count: int = 0
    memory_bytes: int = 0
    host_bytes: int = field(default=0, metadata=NOT_RECORDED)  # what an idle host takes of it, if they share it
    has_bf16_arithmetic: bool = False  # said of CPUs only

    @property
    def kind(self) -> str:
        """Its device type in torch."""
        return "cuda" if self.is_gpu else "cpu"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block can use."""
        return _SHARED_KIB.get(self.arch, 99) * KIB

    @property
    def is_gpu(self) -> bool:
        return self.arch > 0

    @cached_property
    def family(self) -> Family:
        return next(family for family in reversed(Family) if family.value <= max(self.arch, 0))

    @property
    def has_fp4(self) -> bool:
        return self._is_from(Family.BLACKWELL)

    @property
    def has_tma(self) -> bool:
        """The tensor memory accelerator, which copies whole tiles."""
        return self._is_from(Family.HOPPER)

    @property
    def has_pdl(self) -> bool:
        """Programmatic dependent launch: a kernel can be set up while the one before it runs."""
        return self._is_from(Family.HOPPER)

    @property
    def has_wide_mma(self) -> bool:
        """wgmma or tcgen05, which read operands from shared memory and need 64 rows in the left one."""
        return self.family in (Family.HOPPER, Family.BLACKWELL)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether a GEMM's sums can live outside the registers."""
        return self.family is Family.BLACKWELL

    @property
    def sums_fp8_roughly(self) -> bool:
        """Later tensor cores sum FP8 products in full precision."""
        return self.family in (Family.ADA, Family.HOPPER)

    def lacks(self, precision: Precision) -> str | None:
        """Why its tensor cores cannot multiply in that precision, or None."""
        bits = precision.facts.input_bits
        oldest = Family.BLACKWELL if bits == 4 else Family.ADA if bits == 8 else Family.AMPERE
        if self._is_from(oldest):
            return None
        return f"needs sm_{oldest.value} or later for {precision}, not sm_{self.arch}"

    def _is_from(self, oldest: Family) -> bool:
        return self.arch >= oldest.value
