"""One of the two GEMMs on one device: the tilings it can take, and the resources that they need."""

from dataclasses import dataclass
from functools import cached_property

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import UNSET, Params
from moe_autotune.core.units import KIB, format_bytes
from moe_autotune.kernels.triton.schedule import Tiling
from moe_autotune.kernels.triton.scratch import partial_sum_room_bytes, splits_of

TALL_BLOCK_M = 64
_MAX_WEIGHT_ROWS = 256
_NARROWEST_SUBTILE = 32
_MOST_CONVERTED_BYTES = 32 * KIB  # Triton passes a larger tile through shared memory in several rounds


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

    @cached_property
    def options(self) -> dict[str, tuple[int, ...]]:
        """As `choices`, for the fields that a tactic leaves out while they have their first value."""
        options: dict[str, tuple[int, ...]] = {"subtiles": (1, 2, 4), "flatten": (True, False)}
        if self.block_scaled:
            options["scales_ahead"] = (False, True)
        if len(splits := splits_of(self.depth)) > 1:
            options["split_k"] = splits
        if self.device.has_tma:
            options["tma_store"] = (False, True)
        if self.device.has_tensor_memory:
            options["warp_specialize"] = (False, True)
        return options

    def spelt(self, fields: Params) -> Params:
        """Values for a tiling's fields as a change to a tactic, which leaves out an option at its default."""
        defaults = {name: values[0] for name, values in self.options.items()}
        return {
            f"{self.name}_{name}": UNSET if value == defaults.get(name) else value for name, value in fields.items()
        }

    def has_room_for(self, splits: int, tokens: int) -> bool:
        """Whether the workspace holds that many partial sums of each value."""
        sums = tokens * self.problem.top_k * splits * self.columns * self.rows_per_column
        return splits == 1 or 4 * sums <= partial_sum_room_bytes(self.problem, tokens)

    def weight_rows(self, tiling: Tiling) -> int:
        return tiling.block_n * self.rows_per_column

    def uses_wide_mma(self, tiling: Tiling) -> bool:
        return self.device.has_wide_mma and (self.weight_rows(tiling) if tiling.swap_ab else tiling.block_m) >= 64

    def shared_bytes(self, tiling: Tiling, raw_inputs: bool = False) -> int:
        """Meant as an upper bound on what Triton allocates. The tuner also reads the true figure from each build."""
        buffers = tiling.stages if self.uses_wide_mma(tiling) else max(tiling.stages - 1, 2)
        pipeline = buffers * (tiling.block_m + self.weight_rows(tiling)) * tiling.block_k * self.item_bytes
        if raw_inputs:  # twice the size on their way in, and staged once more as FP8
            pipeline += (buffers + 2) * tiling.block_m * tiling.block_k
        scales = 4 * tiling.stages * (tiling.block_m + 4) * self.block_scaled
        return self._with_epilogue(pipeline, tiling) + scales + 2 * KIB

    def _with_epilogue(self, pipeline_bytes: int, tiling: Tiling) -> int:
        tile_bytes = 2 * tiling.block_m * tiling.block_n
        subtile_bytes = tile_bytes // tiling.subtiles
        # In a loop over tiles, a TMA store may still be reading its buffer when the next tile starts.
        stored_bytes = subtile_bytes if tiling.tma_store else 0
        if not (tiling.persistent and tiling.flatten):
            loops = tiling.persistent or tiling.strided
            return max(pipeline_bytes, 2 * tile_bytes) + (stored_bytes if loops else 0)
        converted_bytes = subtile_bytes
        if tiling.subtiles > 1:  # a small one may change threads in float32
            converted_bytes = max(subtile_bytes, min(2 * subtile_bytes, _MOST_CONVERTED_BYTES // 2))
        if self.rows_per_column == 2:  # whole tiles may change threads, and under TMA in float32
            # Without options it stays uncounted, since a released cache may hold a tiling that only just fits.
            has_options = tiling.scales_ahead or tiling.tma_store or tiling.subtiles > 1
            is_wide = has_options and tiling.tma and (self.block_scaled or not self.device.has_tensor_memory)
            wide_bytes = 4 * tile_bytes if self.block_scaled else min(2 * tile_bytes, _MOST_CONVERTED_BYTES)
            converted_bytes = max(tile_bytes, wide_bytes * is_wide)
        # A flattened loop loads its next tile during the epilogue, so the two cannot share memory.
        return pipeline_bytes + converted_bytes + stored_bytes

    def accumulator_registers(self, tiling: Tiling) -> int:
        """Per thread, the partial sums of one K tile included."""
        copies = 2 if self.block_scaled or not tiling.fast_accumulate else 1
        return copies * tiling.block_m * self.weight_rows(tiling) // (32 * tiling.warps)

    def suits_registers(self, tiling: Tiling) -> bool:
        """Whether each thread has enough work, and is likely to hold it without spilling."""
        registers, threads = self.accumulator_registers(tiling), 32 * tiling.warps
        if not (32 if tiling.warps == 8 else 0) <= registers <= (128 if self.uses_wide_mma(tiling) else 64):
            return False
        loops = tiling.persistent or (tiling.strided and self.device.has_tensor_memory)
        if tiling.scales_ahead and loops and self.weight_rows(tiling) == _MAX_WEIGHT_ROWS:
            return False
        if not self.aligned:
            loaded = (tiling.block_m + self.weight_rows(tiling)) * tiling.block_k // threads
            return loaded <= 48 and tiling.block_m <= 64 and not tiling.persistent and registers <= 64
        return tiling.block_m * self.weight_rows(tiling) // threads <= self._most_results(tiling)

    def has_registers_for_options(self, tiling: Tiling) -> bool:
        """On Blackwell, the widest tiles spill once an option is added to the work of their epilogue."""
        results = tiling.block_m * self.weight_rows(tiling) // (32 * tiling.warps)
        by_column = self.problem.has_bias or self.problem.per_channel
        quantizes = self.name == "up" and self.problem.format.is_fp8
        return not (self.device.has_tensor_memory and results > 64 and (by_column or quantizes))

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
        if reason := self._rejects_options(tiling):
            return reason
        if (needed := self.shared_bytes(tiling, raw_inputs)) > self.device.shared_bytes:
            return (
                f"the {self.name} GEMM needs {format_bytes(needed)} of shared memory, "
                f"and the device has {format_bytes(self.device.shared_bytes)}"
            )
        return None

    def _rejects_options(self, tiling: Tiling) -> str | None:
        name, is_tall = self.name, tiling.block_m >= TALL_BLOCK_M
        for option in ("scales_ahead", "subtiles", "tma_store", "warp_specialize"):
            if getattr(tiling, option) != self.options.get(option, (False,))[0] and (tiling.swap_ab or not is_tall):
                return f"{name}_{option} needs {name}_block_m >= {TALL_BLOCK_M} and {name}_swap_ab=False"
        if tiling.split_k > 1 and (is_tall or tiling.persistent):
            return f"{name}_split_k needs {name}_block_m < {TALL_BLOCK_M} and {name}_persistent=0"
        if tiling.split_k > 1 and self.depth % (tiling.split_k * tiling.block_k):
            return f"{name}_split_k x {name}_block_k must divide {self.depth}"
        if tiling.subtiles > 1 and tiling.block_n < tiling.subtiles * _NARROWEST_SUBTILE:
            return f"{name}_subtiles needs {_NARROWEST_SUBTILE} of {name}_block_n for each"
        if tiling.tma_store and self.columns % 16:
            return f"{name}_tma_store needs rows of a multiple of 16 values, not {self.columns}"
        if not (tiling.flatten or tiling.persistent):
            return f"{name}_flatten=False needs {name}_persistent"
        return self._rejects_specializing(tiling) if tiling.warp_specialize else None

    def _rejects_specializing(self, tiling: Tiling) -> str | None:
        name, loops = self.name, tiling.persistent or tiling.strided
        if not tiling.tma or tiling.scales_ahead or tiling.tma_store:
            return f"{name}_warp_specialize needs {name}_tma, and neither {name}_scales_ahead nor {name}_tma_store"
        if loops and name == "up":  # its gather takes warps of its own, which leaves too few registers for the loop
            return "up_warp_specialize needs one program for each tile: neither up_persistent nor up_strided"
        if loops and not (tiling.persistent and tiling.flatten):
            return "down_warp_specialize needs one program for each tile, or a flattened persistent loop"
        return None
