"""The tiling that a GEMM takes untuned: plain pointer loads, in one of a few shapes so that buckets share binaries."""

from typing import NamedTuple

from moe_autotune.backends.triton.gemm_space import GemmSpace
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.units import MIB
from moe_autotune.kernels.triton.schedule import Tiling

MAX_UNSORTED_BLOCK_M = 32
_CACHED_EXPERT_BYTES = 8 * MIB  # a matrix this small stays in L2 while its row tiles pass


class Load(NamedTuple):
    """What uniform routing gives this rank."""

    experts: float  # with at least one row
    rows: float  # per such expert


def expected_load(gemm: GemmSpace, tokens: int) -> Load:
    share = gemm.problem.top_k / gemm.problem.num_experts
    active = 1 - (1 - share) ** tokens
    return Load(max(gemm.problem.num_local_experts * active, 1), tokens * share / active)


def likely_group_m(gemm: GemmSpace, load: Load, block_m: int) -> int:
    expert_bytes = gemm.columns * gemm.rows_per_column * gemm.depth * gemm.item_bytes
    return 16 if expert_bytes > _CACHED_EXPERT_BYTES and 2 * load.rows > block_m else 1


def default_tiling(gemm: GemmSpace, tokens: int) -> Tiling:
    load = expected_load(gemm, tokens)
    block_m = 16 if load.rows <= 12 else 32 if load.rows <= 24 else 64 if load.rows <= 96 else 128
    block_m = min(block_m, 32 if not gemm.aligned else 64 if gemm.block_scaled else 128)
    row_bytes = 64 if not gemm.aligned else 256 if block_m <= 32 else 128
    smallest = Tiling(
        block_m=block_m,
        block_n=16,
        block_k=FP8_BLOCK if gemm.block_scaled else min(row_bytes // gemm.item_bytes, gemm.deepest_block_k),
        warps=4,
        stages=2,
        group_m=likely_group_m(gemm, load, block_m),
        strided="strided" in gemm.choices and block_m < 64,
        fast_accumulate="fast_accumulate" not in gemm.choices,
    )
    shapes = (
        smallest._replace(block_n=weight_rows // gemm.rows_per_column, warps=warps, stages=stages)
        for weight_rows in (256, 128, 64, 32)
        if weight_rows <= _preferred_weight_rows(gemm, load, block_m)
        for warps in ((8,) if block_m == 128 else (4, 8))
        for stages in ((3,) if block_m == 64 or (block_m < 64 and weight_rows == 256) else (4, 3))
    )
    raw_inputs = gemm.problem.format.is_fp8 and block_m <= MAX_UNSORTED_BLOCK_M
    return next((fit for fit in shapes if gemm.suits_registers(fit) and not gemm.rejects(fit, raw_inputs)), smallest)


def _preferred_weight_rows(gemm: GemmSpace, load: Load, block_m: int) -> int:
    rows_per_sm = load.experts * gemm.columns * gemm.rows_per_column / max(gemm.device.sm_count, 1)
    if gemm.block_scaled and gemm.name == "up" and (block_m > 32 or rows_per_sm >= 512):
        return FP8_BLOCK * gemm.rows_per_column  # a whole group of activations, so that the tile can quantize them
    if block_m <= 32:
        return 32 if rows_per_sm < 128 else 64
    return 256 if block_m == 128 and gemm.device.has_wide_mma else 128
