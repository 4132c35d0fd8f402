"""Which tilings a GEMM is offered at a batch size, and in what order.

The costs here only order trials. They are never shown, and no winner is chosen by them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from moe_autotune.backends.tile_prior import tile_scores
from moe_autotune.backends.triton.default import Load, default_tiling, expected_load, likely_group_m
from moe_autotune.backends.triton.gemm_space import GemmSpace
from moe_autotune.core.device import Family
from moe_autotune.core.units import KIB, ceil_div
from moe_autotune.kernels.triton.schedule import Tiling, up_quantizes

_MAX_OFFERED = 48

# Rough rates of one Hopper SM, per clock.
_DRAM_BYTES = 13
_L2_BYTES = 45
_WIDE_MMA_BYTES = 4096  # multiply-adds times the size of an operand
_BYTES_IN_FLIGHT = 48 * KIB  # enough to cover the latency of DRAM
_LAUNCH_CLOCKS = 3000


def ranked_tilings(gemm: GemmSpace, tokens: int) -> list[Tiling]:
    """The tilings worth a trial, the most promising first."""
    load, prior = expected_load(gemm, tokens), tile_scores(gemm.problem, gemm.device, tokens)

    def cost(tiling: Tiling) -> float:
        tile = (tiling.block_m, max(gemm.weight_rows(tiling), 32), max(tiling.block_k, 64))
        return _clocks(gemm, load, tiling) * _feature_factor(gemm, load, tiling) / (prior[tile] + 1e-3) ** 0.02

    # Each further variant counts for less, so that the first trials span many tiles and many ways to load them.
    seen: Counter[tuple[int, ...]] = Counter()
    costs = {}
    for value, tiling in sorted((cost(tiling), tiling) for tiling in _plausible(gemm, load)):
        tile = tiling.block_m, tiling.block_n
        style = *tile, tiling.swap_ab, tiling.tma, tiling.persistent > 0
        seen.update((tile, style))
        costs[tiling] = value * seen[tile] ** 0.06 * seen[style] ** 0.1
    return sorted(costs, key=costs.__getitem__)[:_MAX_OFFERED] or [default_tiling(gemm, tokens)]


def _plausible(gemm: GemmSpace, load: Load) -> Iterator[Tiling]:
    choices = gemm.choices
    heights = [size for size in choices["block_m"] if min(load.rows / 3, 64) <= size <= max(4 * load.rows, 16)]
    widths = [size for size in choices["block_n"] if size < 2 * max(gemm.columns, 16)]
    shallowest = min((128 if gemm.aligned else 64) // gemm.item_bytes, gemm.deepest_block_k)
    depths = [size for size in choices["block_k"] if shallowest <= size <= gemm.deepest_block_k]
    depths = [size for size in depths if gemm.depth % size == 0] or depths[:1]
    for tile in itertools.product(heights, widths, depths, choices["warps"]):
        for tiling in _variants(gemm, load, *tile):
            if tiling.persistent and (tiling.strided or tiling.persistent > _programs_per_sm(gemm, tiling)):
                continue
            if gemm.suits_registers(tiling) and not gemm.rejects(tiling):
                yield tiling


def _variants(gemm: GemmSpace, load: Load, block_m: int, block_n: int, block_k: int, warps: int) -> Iterator[Tiling]:
    choices, tall = gemm.choices, block_m >= 64
    fields: dict[str, Sequence[int]] = {  # in the order of `Tiling`
        "stages": [stages for stages in choices["stages"] if stages <= max(ceil_div(gemm.depth, block_k), 2) + 1],
        "group_m": [likely_group_m(gemm, load, block_m)],
        "swap_ab": [False, True]
        if gemm.device.has_wide_mma and block_m < 64 <= block_n * gemm.rows_per_column
        else [False],
        "tma": choices["tma"],
        "persistent": choices["persistent"] if tall else [0],
        "strided": choices.get("strided", [False])[0 if tall else -1 :],  # short tiles have registers to spare
        "fast_accumulate": choices.get("fast_accumulate", [True]),
        "scales_ahead": [False, True] if tall and gemm.block_scaled else [False],
    }
    for values in itertools.product(*fields.values()):
        yield Tiling(block_m, block_n, block_k, warps, *values)  # type: ignore[arg-type]


def _programs_per_sm(gemm: GemmSpace, tiling: Tiling) -> int:
    by_registers = 2**16 // (32 * tiling.warps * (gemm.accumulator_registers(tiling) + 64))
    return max(min(gemm.device.shared_bytes // gemm.shared_bytes(tiling), by_registers), 1)


def _clocks(gemm: GemmSpace, load: Load, tiling: Tiling) -> float:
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
    rate = _WIDE_MMA_BYTES if gemm.uses_wide_mma(tiling) else _WIDE_MMA_BYTES / 2
    mma = tiles_per_sm * tiling.block_m * rows * depth_bytes / rate
    return 0.85 * max(dram, l2, mma) + 0.15 * (dram + l2 + mma) + _LAUNCH_CLOCKS


def _feature_factor(gemm: GemmSpace, load: Load, tiling: Tiling) -> float:
    """What `_clocks` leaves out."""
    busy = load.rows >= 64
    saves_a_launch = gemm.name == "up" and up_quantizes(gemm.problem, tiling)
    factors = (
        (tiling.tma, 0.92 if busy else 1.01),
        # Triton 3.6 makes each copy a function call there.
        (tiling.tma and gemm.device.family is Family.RTX_BLACKWELL, 1.3),
        # Overlapping the epilogue with the next tile's loads matters where the main loop is short.
        (tiling.persistent, 0.97 if busy and gemm.depth <= 16 * tiling.block_k else 1.01),
        (tiling.strided, 0.99),
        (not tiling.fast_accumulate, 1.1 if busy else 0.98),
        (saves_a_launch, 0.95),
        # Each of Hopper's steps otherwise waits for its scales, and then for its one multiplication.
        (tiling.scales_ahead, 0.93 if gemm.device.family is Family.HOPPER else 1.01),
        (tiling.stages == 2, 1.15),
        (tiling.stages == 3 and _programs_per_sm(gemm, tiling) == 1, 1.02),
        (tiling.stages > 4, 1.02),
    )
    return math.prod(factor for applies, factor in factors if applies)
