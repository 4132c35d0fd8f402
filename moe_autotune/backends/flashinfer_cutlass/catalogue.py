"""Which kernel each tactic id stands for, so that search can try the likelier ones first.

The compiled module only counts its tactics. The lists here follow `get_candidate_configs` and
`getTmaWarpSpecializedConfigs` in FlashInfer 0.7.6.post1's source. They decide what `tactics` lists and the order of
trials. Which ids may run, the module itself says.
"""

from collections import Counter
from dataclasses import dataclass, replace

from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div, round_up

# Tile M and N. On Blackwell, a tile that a pair of SMs computes has its M doubled here.
_HOPPER_TILES = ((128, 16), (128, 32), (128, 64), (128, 128), (128, 256), (256, 128))
_BLACKWELL_TILES = ((128, 128), (128, 256), (128, 32), (64, 64), (64, 32), (64, 128), (64, 256), (128, 64))
_BLACKWELL_PAIRED_TILES = ((128, 128), (128, 256), (128, 64), (256, 64), (256, 128), (256, 256))
_FP4_TILES = ((128, 64), (128, 128), (128, 256))
_FP4_TILES_WITH_PAIRS = ((128, 64), (256, 64), (128, 128), (128, 256), (256, 128), (256, 256))
# Hopper's kernels for bf16 inputs and FP4 weights: the depths of each tile.
_MIXED_TILES = {
    **dict.fromkeys(((m, n) for m in (64, 128) for n in (16, 32, 64, 128)), (128, 256, 512)),
    (128, 256): (128, 256),
    (256, 128): (128, 256),
    (256, 256): (128,),
}
_HOPPER_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2))


@dataclass(frozen=True)
class Kernel:
    """One entry of a GEMM's tactic list."""

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)  # in tiles
    tma_epilogue: bool = True
    fused_finalize: bool = False
    swapped: bool = False  # tokens run along N, not M
    ampere: bool = False
    depth: int = 0  # of a tile, where the list has several

    def takes(self, columns: int, depth: int) -> bool:
        """Whether it runs a GEMM with that N and K, as the binding's `isProfileShapeSupported` says."""
        if not self.depth:
            return True
        tile_m, tile_n = self.tile
        if depth % self.depth or columns % tile_m or columns < tile_n:
            return False
        if self.depth == 256:
            return self.tile not in ((128, 256), (256, 128))
        return self.depth == 128 or tile_n < 128


def stage_kernels(problem: Problem, arch: int) -> tuple[list[Kernel], list[Kernel]] | None:
    """GEMM1's and GEMM2's lists in FlashInfer's order, or None where we do not know them."""
    precision = problem.precision
    if arch == 90 and precision is Precision.MXFP4:
        return _mixed_kernels(), _mixed_kernels()  # they never fuse finalize
    if arch == 90:
        base = _hopper_kernels()
    elif arch == 100 or (arch == 103 and precision is not Precision.NVFP4):
        base = _blackwell_kernels(precision)
    else:
        return None
    fused = [replace(kernel, fused_finalize=True) for kernel in base if kernel.tma_epilogue]
    ampere = [] if precision.quantized else [Kernel((m, 128), ampere=True) for m in (32, 64, 128) for _ in range(3)]

    def complete(kernels: list[Kernel]) -> list[Kernel]:
        return kernels + [replace(kernel, swapped=True) for kernel in kernels] + ampere

    return complete(base), complete(base if problem.deterministic else base + fused)


def promising_order(kernels: list[Kernel], problem: Problem, tokens: int) -> list[int]:
    """The positions of a list, by a rough cost model that has not been checked against timings."""
    rows = ceil_div(tokens * problem.top_k, problem.num_experts)
    costs = [_cost(kernel, rows) for kernel in kernels]
    # Each further variant of a tile is put back, so that a short search still sees many tiles.
    variants: Counter[object] = Counter()
    for position in sorted(range(len(kernels)), key=costs.__getitem__):
        kernel = kernels[position]
        family = (kernel.tile, kernel.depth, kernel.swapped, kernel.fused_finalize, kernel.ampere)
        costs[position] *= 1.15 ** variants[family]
        variants[family] += 1
    return sorted(range(len(kernels)), key=costs.__getitem__)


def _cost(kernel: Kernel, rows: int) -> float:
    """Rows computed, padding included, times a factor for the operand traffic of small tiles."""
    token_side = int(kernel.swapped)
    computed = round_up(rows, kernel.tile[token_side] * kernel.cluster[token_side])
    # Ampere's instructions reach a fraction of the newer ones' rate, which tells only once there are many rows.
    rate = 1 + min(rows / 64, 1) if kernel.ampere else 1
    return computed * rate * (1 + 64 / kernel.tile[0] + 64 / kernel.tile[1])


def _hopper_kernels() -> list[Kernel]:
    kernels = []
    for tile in _HOPPER_TILES:
        clusters = _HOPPER_CLUSTERS if tile[1] >= 128 else _HOPPER_CLUSTERS[:2]
        kernels += [Kernel(tile, cluster) for cluster in clusters]
    return kernels


def _mixed_kernels() -> list[Kernel]:
    return [
        Kernel(tile, cluster, swapped=True, depth=depth)
        for tile, depths in _MIXED_TILES.items()
        for depth in depths
        for cluster in _HOPPER_CLUSTERS
    ]


def _blackwell_kernels(precision: Precision) -> list[Kernel]:
    narrow = ((128, 16),) if precision is Precision.FP8 else ()
    single: tuple[tuple[int, int], ...] = (*_BLACKWELL_TILES, *narrow)
    with_pairs: tuple[tuple[int, int], ...] = (*_BLACKWELL_TILES, *_BLACKWELL_PAIRED_TILES, *narrow)
    if precision.facts.is_four_bit:
        single, with_pairs = _FP4_TILES, _FP4_TILES_WITH_PAIRS
    # Clusters chosen at launch come first, then those fixed at compile time.
    groups = (((1, 1), single), ((4, 1), with_pairs), ((4, 2), with_pairs), ((1, 1), with_pairs))
    return [
        Kernel(tile, (ceil_div(m * 128, max(tile[0], 128)), n), tma_epilogue)
        for tma_epilogue in ((True,) if precision.facts.is_four_bit else (True, False))
        for (m, n), tiles in groups
        for tile in tiles
    ]
