"""Changes that are tried on a bucket's best tilings. Each costs a build, so it is offered only where it can pay.

Like the ranking's costs, the limits here only choose trials.
"""

from typing import NamedTuple

from moe_autotune.backends.triton.compiler import cannot_build_tiling
from moe_autotune.backends.triton.default import expected_load
from moe_autotune.backends.triton.gemm_space import TALL_BLOCK_M, GemmSpace
from moe_autotune.core.tactic import Params
from moe_autotune.kernels.triton.schedule import Tiling

_BUSY_WEIGHT_ROWS_PER_SM = 128  # four programs of the narrowest tile
_LEAST_SPLIT_DEPTH = 512
_SHORT_DEPTH_BYTES = 4096  # a tile with a longer main loop spends little of its time on storing
_WIDEST_WHOLE_TILE = 128  # storing a wider one at once takes nearly all of a thread's registers


class Leader(NamedTuple):
    """A GEMM with its most promising tiling, which stands in for the one that search will find."""

    gemm: GemmSpace
    tiling: Tiling


def main_loop_changes(up: Leader, down: Leader, tokens: int) -> list[Params]:
    """Split-K or specialised warps: for both GEMMs, and then for each alone, which needs no further build."""
    ups, downs = _main_loop_changes(up, tokens), _main_loop_changes(down, tokens)
    together = [{**ups[0], **downs[0]}] if ups and downs else []
    return [*together, *ups, *downs]


def epilogue_changes(up: Leader, down: Leader) -> list[Params]:
    """The up GEMM sums a long row for each value that it stores, so this is mostly about the down GEMM."""
    changes: list[Params] = []
    if down.tiling.block_m >= TALL_BLOCK_M and down.gemm.device.has_tma:
        unflattened = {"tma": True, "persistent": 1, "flatten": False}
        if down.gemm.depth * down.gemm.item_bytes <= _SHORT_DEPTH_BYTES:
            changes += _storing_changes(down, unflattened)
        changes += _fitting(down, unflattened)
    if up.tiling.persistent:
        changes += _fitting(up, {"flatten": False})
    return changes


def _storing_changes(down: Leader, unflattened: Params) -> list[Params]:
    by_tma: Params = {"tma_store": True, "subtiles": 4}
    if cannot_build_tiling(down.tiling._replace(tma_store=True, persistent=1)):  # the best tiling may be persistent
        by_tma = {**by_tma, **unflattened}
    changes = _fitting(down, by_tma)
    if down.tiling.block_n > _WIDEST_WHOLE_TILE:
        changes += _fitting(down, {"subtiles": 2})
    return changes


def _main_loop_changes(leader: Leader, tokens: int) -> list[Params]:
    gemm = leader.gemm
    if leader.tiling.block_m < TALL_BLOCK_M:
        splits = _useful_splits(gemm, tokens)
        return _fitting(leader, {"split_k": splits}) if splits > 1 else []
    change = {"warp_specialize": True, "tma": True}
    if "strided" in gemm.choices:
        change["strided"] = False
    if gemm.block_scaled:
        change["scales_ahead"] = False
    # Only in a persistent loop do some warps store a tile while others multiply the next.
    return _fitting(leader, {**change, "persistent": 1}) or _fitting(leader, {**change, "persistent": 0})


def _useful_splits(gemm: GemmSpace, tokens: int) -> int:
    """Where there are too few tiles to fill the GPU, the most splits that leave each program some depth."""
    weight_rows = expected_load(gemm, tokens).experts * gemm.columns * gemm.rows_per_column
    if weight_rows >= _BUSY_WEIGHT_ROWS_PER_SM * gemm.device.sm_count:
        return 1
    deep_enough = [splits for splits in gemm.options.get("split_k", ()) if gemm.depth >= splits * _LEAST_SPLIT_DEPTH]
    return max((splits for splits in deep_enough if gemm.has_room_for(splits, tokens)), default=1)


def _fitting(leader: Leader, fields: Params) -> list[Params]:
    """The change to those fields of a tiling, if the leading one can take it."""
    gemm = leader.gemm
    if not fields.keys() <= {*gemm.choices, *gemm.options}:
        return []
    changed = leader.tiling._replace(**fields)  # type: ignore[arg-type]
    if not (gemm.suits_registers(changed) and gemm.has_registers_for_options(changed)):
        return []
    if gemm.rejects(changed) or cannot_build_tiling(changed):
        return []
    return [gemm.spelt(fields)]
