"""Which tilings a GEMM is offered at a batch size, and in what order.

The costs here only order trials. They are never shown, and no winner is chosen by them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from moe_autotune.backends.tile_prior import tile_scores
from moe_autotune.backends.triton.gemm import Gemm
from moe_autotune.kernels.triton.schedule import Tiling, up_quantizes
from moe_autotune.units import KIB, ceil_div

MAX_OFFERED = 64

# Rough rates of one Hopper SM, per clock.
_DRAM_BYTES = 13
_L2_BYTES = 28
_WIDE_MMA_BYTES = 8192  # multiply-adds times the size of an operand
_BYTES_IN_FLIGHT = 32 * KIB  # enough to cover the latency of DRAM
_LAUNCH_CLOCKS = 3000


class Load(NamedTuple):
    """What uniform routing gives this rank."""

    experts: float  # with at least one row
    rows: float  # per such expert


def expected_load(gemm: Gemm, tokens: int) -> Load:
    share = gemm.problem.top_k / gemm.problem.num_experts
    active = 1 - (1 - share) ** tokens
    return Load(max(gemm.problem.num_local_experts * active, 1), tokens * share / active)


def default_tiling(gemm: Gemm, tokens: int) -> Tiling:
    """Plain pointer loads and one program per tile, in one of five shapes, so that buckets share binaries."""
    load = expected_load(gemm, tokens)
    block_m = 16 if load.rows <= 12 else 32 if load.rows <= 24 else 64 if load.rows <= 96 else 128
    if not _aligned(gemm):
        block_m = min(block_m, 32)
    if block_m <= 32:
        underfilled = load.experts * gemm.columns * gemm.rows_per_column < 2 * 64 * gemm.device.sm_count
        weight_rows, row_bytes = 32 if underfilled else 64, 256 if _aligned(gemm) else 64
    else:
        weight_rows, row_bytes = 256 if block_m == 128 and gemm.has_wide_mma and gemm.item_bytes == 2 else 128, 128
    tiling = Tiling(
        block_m=block_m,
        block_n=weight_rows // gemm.rows_per_column,
        block_k=min(row_bytes // gemm.item_bytes, _deepest(gemm)) if not gemm.block_scaled else _deepest(gemm),
        warps=8 if block_m == 128 else 4,
        stages=4,
        group_m=16 if load.rows > 2 * block_m else 1,
        fast_accumulate="fast_accumulate" not in gemm.choices,
    )
    return next(fit for stages in (4, 3, 2) if not gemm.rejects(fit := tiling._replace(stages=stages)))


def ranked_tilings(gemm: Gemm, tokens: int) -> list[Tiling]:
    """The tilings worth a trial, the most promising first."""
    load, prior = expected_load(gemm, tokens), tile_scores(gemm.problem, gemm.device, tokens)

    def cost(tiling: Tiling) -> float:
        tile = (tiling.block_m, max(gemm.weight_rows(tiling), 32), max(tiling.block_k, 64))
        return _clocks(gemm, load, tiling) * _feature_factor(gemm, load, tiling) / (prior[tile] + 1e-3) ** 0.02

    # Each further variant of a tile counts for less, so that the first trials span many tiles.
    seen: Counter[tuple[int, int]] = Counter()
    costs = {}
    for value, tiling in sorted((cost(tiling), tiling) for tiling in _plausible(gemm, load)):
        seen[tiling.block_m, tiling.block_n] += 1
        costs[tiling] = value * seen[tiling.block_m, tiling.block_n] ** 0.1
    return sorted(costs, key=costs.__getitem__)[:MAX_OFFERED] or [default_tiling(gemm, tokens)]


def _aligned(gemm: Gemm) -> bool:
    """Other rows are loaded a value at a time, each through its own register, so only small tiles fit."""
    return gemm.depth * gemm.item_bytes % 16 == 0


def _deepest(gemm: Gemm) -> int:
    """The largest block_k that is not mostly padding."""
    sizes = gemm.choices["block_k"]
    return max((size for size in sizes if size <= gemm.depth), default=sizes[0])


def _plausible(gemm: Gemm, load: Load) -> Iterator[Tiling]:
    choices = gemm.choices
    heights = [size for size in choices["block_m"] if min(load.rows / 3, 64) <= size <= max(4 * load.rows, 16)]
    widths = [size for size in choices["block_n"] if size < 2 * max(gemm.columns, 16)]
    depths = [size for size in choices["block_k"] if min(128 // gemm.item_bytes, _deepest(gemm)) <= size]
    depths = [size for size in depths if size <= _deepest(gemm)]
    depths = [size for size in depths if gemm.depth % size == 0] or depths[:1]
    for tile in itertools.product(heights, widths, depths, choices["warps"]):
        block_m, block_n, block_k, _ = tile
        variants = itertools.product(
            [stages for stages in choices["stages"] if stages <= max(ceil_div(gemm.depth, block_k), 2) + 1],
            choices["group_m"] if load.rows > 2 * block_m else (1,),
            (False, True) if block_m < 64 <= block_n and gemm.has_wide_mma else (False,),
            choices["tma"],
            choices["persistent"] if block_m >= 64 else (0,),
            choices.get("fast_accumulate", (True,)),
        )
        for variant in variants:
            tiling = Tiling._make((*tile, *variant))
            if _fits_registers(gemm, tiling) and not gemm.rejects(tiling):
                if tiling.persistent <= _programs_per_sm(gemm, tiling):
                    yield tiling


def _fits_registers(gemm: Gemm, tiling: Tiling) -> bool:
    registers = gemm.accumulator_registers(tiling)
    if tiling.warps == 8 and registers < 32:
        return False  # too little work to share out
    loaded = (tiling.block_m + gemm.weight_rows(tiling)) * tiling.block_k // (32 * tiling.warps)
    if not _aligned(gemm) and loaded > 48:
        return False
    return registers <= (128 if gemm.uses_wide_mma(tiling) else 64)


def _programs_per_sm(gemm: Gemm, tiling: Tiling) -> int:
    by_registers = 2**16 // (32 * tiling.warps * (gemm.accumulator_registers(tiling) + 64))
    return max(min(gemm.device.shared_bytes // gemm.shared_bytes(tiling), by_registers), 1)


def _clocks(gemm: Gemm, load: Load, tiling: Tiling) -> float:
    """The slowest of DRAM, L2 and the tensor cores, and a share of the other two."""
    sms, rows = max(gemm.device.sm_count, 1), gemm.weight_rows(tiling)
    depth_bytes = ceil_div(gemm.depth, tiling.block_k) * tiling.block_k * gemm.item_bytes
    row_tiles = max(load.rows / tiling.block_m + 0.5, 1)
    tiles = load.experts * row_tiles * ceil_div(gemm.columns, tiling.block_n)
    tiles_per_sm = math.ceil(tiles / sms)
    stage_bytes = rows * tiling.block_k * gemm.item_bytes
    in_flight = min(tiles / sms, _programs_per_sm(gemm, tiling)) * (tiling.stages - 1) * stage_bytes
    dram = tiles / row_tiles * rows * depth_bytes / (sms * _DRAM_BYTES * min(in_flight / _BYTES_IN_FLIGHT, 1))
    l2 = tiles_per_sm * (load.rows / row_tiles + rows) * depth_bytes / _L2_BYTES
    rate = _WIDE_MMA_BYTES if gemm.uses_wide_mma(tiling) else _WIDE_MMA_BYTES / 3
    mma = tiles_per_sm * tiling.block_m * rows * depth_bytes / rate
    return 0.85 * max(dram, l2, mma) + 0.15 * (dram + l2 + mma) + _LAUNCH_CLOCKS


def _feature_factor(gemm: Gemm, load: Load, tiling: Tiling) -> float:
    """What `_clocks` leaves out."""
    busy = load.rows >= 64
    saves_a_launch = gemm.name == "up" and up_quantizes(gemm.problem, tiling)
    large_experts = gemm.columns * gemm.rows_per_column * gemm.depth * gemm.item_bytes > 2**24
    factors = (
        (tiling.tma, 0.92 if busy else 1.01),
        (tiling.persistent, 0.97 if busy else 1.03),
        (tiling.group_m > 1, 0.97 if large_experts else 1.02),
        (not tiling.fast_accumulate, 1.1 if busy else 0.98),
        (saves_a_launch, 0.95),
        (tiling.stages == 2, 1.15),
        (tiling.stages > 4, 1.02),
    )
    return math.prod(factor for applies, factor in factors if applies)
