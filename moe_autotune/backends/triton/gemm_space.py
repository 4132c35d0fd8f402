"""One of the two GEMMs on one device: the tilings it can take, and the resources that they need."""

from dataclasses import dataclass
from functools import cached_property

from moe_autotune.device import Device, Family
from moe_autotune.formats import Precision
from moe_autotune.formats.fp8_block import FP8_BLOCK
from moe_autotune.kernels.triton.schedule import Tiling
from moe_autotune.problem import Problem
from moe_autotune.units import KIB, format_bytes

_MAX_WEIGHT_ROWS = 256


@dataclass(frozen=True)
class GemmSpace:
    name: str  # up or down
    problem: Problem
    device: Device

    @cached_property
    def columns(self) -> int:
        return self.problem.intermediate_size if self.name == "up" else self.problem.hidden_size

    @cached_property
    def depth(self) -> int:
        return self.problem.hidden_size if self.name == "up" else self.problem.intermediate_size

    @cached_property
    def rows_per_column(self) -> int:
        """Weight rows behind one output column."""
        return 2 if self.name == "up" and self.problem.gated else 1

    @cached_property
    def item_bytes(self) -> int:
        return 1 if self.problem.format.is_fp8 else 2

    @cached_property
    def block_scaled(self) -> bool:
        return self.problem.format.block_scaled

    @cached_property
    def aligned(self) -> bool:
        """Whether rows are a multiple of 16 bytes. Others are loaded a value at a time, each through a register."""
        return self.depth * self.item_bytes % 16 == 0

    @cached_property
    def deepest_block_k(self) -> int:
        """The largest block_k that is not mostly padding."""
        sizes = self.choices["block_k"]
        return max((size for size in sizes if size <= self.depth), default=sizes[0])

    @cached_property
    def choices(self) -> dict[str, tuple[int, ...]]:
        """The values of each field of `Tiling` that is a choice here. The others keep their defaults."""
        choices: dict[str, tuple[int, ...]] = {
            "block_m": (16, 32, 64, 128),
            "block_n": (16, 32, 64, 128) if self.block_scaled else (16, 32, 64, 128, 256),
            "block_k": (FP8_BLOCK,) if self.block_scaled else (32, 64, 128, 256),
            "warps": (4, 8),
            "stages": (2, 3, 4, 5, 6),
            "group_m": (1, 4, 16),
            "swap_ab": (False, True),
            "tma": (False, True),
            "persistent": (0, 1, 2),
        }
        if self.problem.ep_size > 1:
            choices["strided"] = (False, True)
        if self.problem.precision is Precision.FP8 and self.device.sums_fp8_roughly:
            choices["fast_accumulate"] = (False, True)
        return choices

    def weight_rows(self, tiling: Tiling) -> int:
        return tiling.block_n * self.rows_per_column

    def uses_wide_mma(self, tiling: Tiling) -> bool:
        return self.device.has_wide_mma and (self.weight_rows(tiling) if tiling.swap_ab else tiling.block_m) >= 64

    def shared_bytes(self, tiling: Tiling, raw_inputs: bool = False) -> int:
        """An upper bound on what Triton allocates; the compile tests hold it against the compiler."""
        buffers = tiling.stages if self.uses_wide_mma(tiling) else max(tiling.stages - 1, 2)
        pipeline = buffers * (tiling.block_m + self.weight_rows(tiling)) * tiling.block_k * self.item_bytes
        if raw_inputs:  # twice the size on their way in, and staged once more as FP8
            pipeline += (buffers + 2) * tiling.block_m * tiling.block_k
        scales = 4 * tiling.stages * (tiling.block_m + 4) * self.block_scaled
        epilogue = 2 * tiling.block_m * tiling.block_n
        # A persistent program loads its next tile during the epilogue, so the two cannot share memory.
        return (pipeline + epilogue if tiling.persistent else max(pipeline, 2 * epilogue)) + scales + 2 * KIB

    def accumulator_registers(self, tiling: Tiling) -> int:
        """Per thread, the partial sums of one K tile included."""
        copies = 2 if self.block_scaled or not tiling.fast_accumulate else 1
        return copies * tiling.block_m * self.weight_rows(tiling) // (32 * tiling.warps)

    def suits_registers(self, tiling: Tiling) -> bool:
        """Whether each thread has enough work, and is likely to hold it without spilling."""
        registers, threads = self.accumulator_registers(tiling), 32 * tiling.warps
        if not (32 if tiling.warps == 8 else 0) <= registers <= (128 if self.uses_wide_mma(tiling) else 64):
            return False
        if not self.aligned:
            loaded = (tiling.block_m + self.weight_rows(tiling)) * tiling.block_k // threads
            return loaded <= 48 and tiling.block_m <= 64 and not tiling.persistent and registers <= 64
        return tiling.block_m * self.weight_rows(tiling) // threads <= self._most_results(tiling)

    def _most_results(self, tiling: Tiling) -> int:
        """How many products a thread can hold in the epilogue, as found by compiling with Triton 3.6 and 3.9."""
        by_column = self.problem.has_bias or self.problem.per_channel
        blackwell = self.device.family in (Family.BLACKWELL, Family.RTX_BLACKWELL)
        if tiling.swap_ab and not tiling.fast_accumulate:
            return 32
        if not (tiling.persistent or tiling.strided):
            return 64 if by_column and blackwell and tiling.warps == 4 else 128
        # A loop over tiles keeps its addresses in registers throughout.
        if by_column or tiling.swap_ab:
            return 32 if blackwell else 64
        lean = tiling.tma and tiling.warps == 8 and self.item_bytes == 2 and (tiling.persistent or not blackwell)
        return 128 if lean else 64

    def rejects(self, tiling: Tiling, raw_inputs: bool = False) -> str | None:
        """Why the tiling cannot run here."""
        if tiling.tma and not self.device.has_tma:
            return f"{self.name}_tma needs sm_90 or later"
        if tiling.tma and self.depth % tiling.block_k:  # vLLM 0.35's source warns that Triton miscompiles the rest
            return f"{self.name}_tma needs a {self.name}_block_k that divides {self.depth}"
        if self.weight_rows(tiling) > _MAX_WEIGHT_ROWS:
            return f"{self.name}_block_n reads more than {_MAX_WEIGHT_ROWS} weight rows"
        if (needed := self.shared_bytes(tiling, raw_inputs)) > self.device.shared_bytes:
            return (
                f"the {self.name} GEMM needs {format_bytes(needed)} of shared memory, "
                f"and the device has {format_bytes(self.device.shared_bytes)}"
            )
        return None
