"""The grouped GEMM, which is both the up GEMM and the down GEMM.

| | reads | then | writes |
|---|---|---|---|
| up | hidden states, by token | activates, and quantizes if it can | activations, by row |
| up, with split-K | the same | | float32 partial sums, by row and split |
| down | activations, by row | | results, by route, or by row if TMA stores them |
| down, with split-K | the same | | float32 partial sums, by route and split |
"""

from typing import Any

import triton
import triton.language as tl
from moe_autotune.kernels.triton.activation import activate
from moe_autotune.kernels.triton.epilogue import store_tile
from moe_autotune.kernels.triton.matmul import multiply_tile, prefetch_weights, split_gated
from moe_autotune.kernels.triton.overlap import WAITS_LATE, await_earlier_kernels, load_routing, wait_first, wait_late
from moe_autotune.kernels.triton.routing import find_sorted_tile, find_unsorted_tile, first_routes, sorted_tiles

_NUMBERS = [
    *("scale_row_stride", "scale_group_stride", "output_row_stride", "output_group_stride"),
    *("id_words", "num_routes", "first_expert", "group_size", "wait"),
]


def _name_in_profiles(specialization: Any) -> str:
    return "up_gemm" if specialization.constants["GEMM"].is_up else "down_gemm"


@triton.jit(
    repr=_name_in_profiles,
    do_not_specialize=_NUMBERS,
    do_not_specialize_on_alignment=["input_scales", "weight_scales", "bias", "output_scales", "ids"],
)
def expert_gemm(
    inputs,  # [tokens or rows, depth]
    input_scales,  # [tokens or rows, groups]
    scale_row_stride,  # arguments, so that one binary reads our scales and any engine's
    scale_group_stride,
    weight,  # [e, parts x columns, depth]
    weight_scales,
    bias,
    prefetched_weight,  # the same as a pointer; only if `wait` is not None
    outputs,
    output_descriptor,  # the same; only with TMA stores
    output_scales,  # only with FP8 outputs
    output_row_stride,  # of those scales
    output_group_stride,
    ids,
    id_words,
    row_ends,
    row_routes,  # None where the rows' routes do not matter
    num_routes,
    first_expert,
    group_size,  # see `_sorted_tile`
    wait,  # see `overlap`
    ROUTING: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
    OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,  # None where this kernel applies none
):
    """Only the device knows how many tiles there are, so programs either stride over them or outnumber them.

    The grid's second axis is the split of the depth.

    No race: a local route is in exactly one row tile, a tile has exactly one program for each split, and a program
    stores only its tile's live rows and real columns. All that it uses was written by earlier kernels.
    """
    wait_first(wait)
    tensors = (
        (inputs, input_scales, scale_row_stride, scale_group_stride),
        (weight, weight_scales, bias),
        (outputs, output_descriptor, output_scales, output_row_stride, output_group_stride),
    )
    COLUMN_TILES: tl.constexpr = (GEMM.columns + TILING.block_n - 1) // TILING.block_n
    program = tl.program_id(0)
    if ROUTING.sort:
        table, row_tiles = sorted_tiles(row_ends, wait, ROUTING, TILING.block_m)
        order = table, row_tiles, row_routes, group_size
        has_tile = program < row_tiles * COLUMN_TILES
        if TILING.strided:
            if wait is not None:  # noqa: SIM102 - only the outer test is settled at compile time
                if has_tile & (wait == WAITS_LATE):  # not in the loop, whose loads the compiler moves ahead
                    first_tile = _sorted_tile(program, order, wait, COLUMN_TILES, TILING)
                    _prefetch_and_wait(prefetched_weight, first_tile, wait, GEMM, TILING)
            for index in tl.range(
                program,
                row_tiles * COLUMN_TILES,
                tl.num_programs(0),
                flatten=TILING.persistent > 0,
                warp_specialize=TILING.warp_specialize,
            ):
                tile = _sorted_tile(index, order, None, COLUMN_TILES, TILING)
                _run_tile(tensors, tile, ROUTING, GEMM, TILING, OUTPUT, ACTIVATION)
        elif has_tile:  # no loop, whose invariants would hold some 60 registers
            tile = _sorted_tile(program, order, wait, COLUMN_TILES, TILING)
            _prefetch_and_wait(prefetched_weight, tile, wait, GEMM, TILING)
            _run_tile(tensors, tile, ROUTING, GEMM, TILING, OUTPUT, ACTIVATION)
    else:
        # One program for each route and column tile; those whose route leads no tile end here.
        route = program // COLUMN_TILES
        expert, has_tile, chosen = find_unsorted_tile(
            ids, id_words, num_routes, first_expert, route, wait, ROUTING, TILING.block_m
        )
        if has_tile:
            routes = first_routes(chosen, TILING.block_m)
            tile = expert, program % COLUMN_TILES * TILING.block_n, route, routes, routes, routes >= 0, False
            _prefetch_and_wait(prefetched_weight, tile, wait, GEMM, TILING)
            _run_tile(tensors, tile, ROUTING, GEMM, TILING, OUTPUT, ACTIVATION)
    if wait is not None:  # noqa: SIM102
        # Other idle programs make room at once. Were none to wait, the next kernel could overtake the last.
        if program == 0:
            wait_late(wait)


@triton.jit
def _prefetch_and_wait(prefetched_weight, tile, wait, GEMM: tl.constexpr, TILING: tl.constexpr):
    if wait is not None:  # noqa: SIM102
        if wait == WAITS_LATE:
            prefetch_weights(prefetched_weight, tile, GEMM, TILING)
            await_earlier_kernels(True)


@triton.jit
def _sorted_tile(index, order, wait, COLUMN_TILES: tl.constexpr, TILING: tl.constexpr):
    """Tiles are numbered `group_size` row tiles at a time, down each column and then across."""
    table, row_tiles, row_routes, group_size = order
    first_row_tile = index // (group_size * COLUMN_TILES) * group_size
    size = tl.minimum(row_tiles - first_row_tile, group_size)
    within = index - first_row_tile * COLUMN_TILES
    row_tile, column_tile = first_row_tile + within % size, within // size
    expert, first_row, end = find_sorted_tile(table, row_tile, TILING.block_m)
    rows = first_row + tl.arange(0, TILING.block_m)
    live = rows < end
    routes = rows
    if row_routes is not None:
        routes = load_routing(row_routes + rows, live, 0, wait)
    is_full = first_row + TILING.block_m <= end
    return expert, column_tile * TILING.block_n, first_row, rows, routes, live, is_full


@triton.jit
def _run_tile(
    tensors,
    tile,
    ROUTING: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
    OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    inputs, weights, outputs = tensors
    expert, first_column, first_row, rows, routes, live, is_full = tile
    if GEMM.is_up:
        sources, targets = routes // ROUTING.top_k, rows
    else:
        sources, targets = rows, routes
    # In 64 bits, since routes x width passes 2^31 in a large batch.
    source_tile = expert, first_column, first_row, sources.to(tl.int64), live
    values = multiply_tile(inputs, weights, source_tile, GEMM, TILING)
    targets = targets.to(tl.int64)
    if TILING.split_k > 1:
        targets = (targets * TILING.split_k + tl.program_id(1)) * GEMM.parts
    up = None
    if GEMM.parts == 2:
        values, up = split_gated(values, GEMM, TILING)
    if ACTIVATION is not None:
        values = activate(values, up, ACTIVATION)
    elif GEMM.parts == 2:  # a partial sum's up values are the row after its gate values
        store_tile(outputs, up, (targets + 1, live, first_row, is_full, first_column), OUTPUT)
    store_tile(outputs, values, (targets, live, first_row, is_full, first_column), OUTPUT)
