"""The grouped GEMM, which is both the up GEMM and the down GEMM.

| | reads | then | writes |
|---|---|---|---|
| up | hidden states, by token | activates, and quantizes if it can | activations, by row |
| down | activations, by row | | results, by route |
"""

from typing import Any

import triton
import triton.language as tl
from moe_autotune.kernels.triton.activation import activate
from moe_autotune.kernels.triton.matmul import mask_below, multiply_tile, split_gated
from moe_autotune.kernels.triton.overlap import await_earlier_kernels
from moe_autotune.kernels.triton.quantize import scale_of, to_fp8
from moe_autotune.kernels.triton.routing import find_sorted_tile, find_unsorted_tile, first_routes, sorted_tiles


def _name_in_profiles(specialization: Any) -> str:
    return "down_gemm" if specialization.constants["ACTIVATION"] is None else "up_gemm"


@triton.jit(
    repr=_name_in_profiles,
    do_not_specialize=["scale_row_stride", "scale_group_stride", "id_words", "num_routes", "first_expert", "group_m"],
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
    outputs,  # [rows or routes, columns]
    output_scales,  # only with FP8 outputs
    ids,
    id_words,
    row_ends,
    row_routes,
    num_routes,
    first_expert,
    group_m,
    ROUTING: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
    ACTIVATION: tl.constexpr,  # None for the down GEMM
    PDL: tl.constexpr,
):
    """Only the device knows how many tiles there are, so programs either stride over them or outnumber them.

    No race: a local route is in exactly one row tile, a tile has exactly one program, and a program stores only its
    tile's live rows and real columns. All that it uses was written by earlier kernels.
    """
    await_earlier_kernels(PDL)
    COLUMN_TILES: tl.constexpr = (GEMM.columns + TILING.block_n - 1) // TILING.block_n
    scaled_inputs = inputs, input_scales, scale_row_stride, scale_group_stride
    tensors = scaled_inputs, (weight, weight_scales, bias), (outputs, output_scales)
    program = tl.program_id(0)
    if ROUTING.sort:
        table, row_tiles = sorted_tiles(row_ends, ROUTING, TILING.block_m)
        if TILING.strided:
            for index in tl.range(program, row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=TILING.persistent > 0):
                tile = _sorted_tile(index, table, row_tiles, row_routes, group_m, COLUMN_TILES, TILING)
                _run_tile(tensors, tile, ROUTING, GEMM, TILING, ACTIVATION)
        elif program < row_tiles * COLUMN_TILES:  # no loop, whose invariants would hold some 60 registers
            tile = _sorted_tile(program, table, row_tiles, row_routes, group_m, COLUMN_TILES, TILING)
            _run_tile(tensors, tile, ROUTING, GEMM, TILING, ACTIVATION)
    else:
        # One program for each route and column tile; those whose route leads no tile end here.
        route = program // COLUMN_TILES
        expert, leads, chosen = find_unsorted_tile(
            ids, id_words, num_routes, first_expert, route, ROUTING, TILING.block_m
        )
        if leads:
            routes = first_routes(chosen, TILING.block_m)
            tile = expert, program % COLUMN_TILES * TILING.block_n, route, routes, routes, routes >= 0
            _run_tile(tensors, tile, ROUTING, GEMM, TILING, ACTIVATION)


@triton.jit
def _sorted_tile(index, table, row_tiles, row_routes, group_m, COLUMN_TILES: tl.constexpr, TILING: tl.constexpr):
    """Tiles are numbered `group_m` row tiles at a time, down each column and then across."""
    first = index // (group_m * COLUMN_TILES) * group_m
    height = tl.minimum(row_tiles - first, group_m)
    within = index - first * COLUMN_TILES
    expert, first_row, end = find_sorted_tile(table, first + within % height, TILING.block_m)
    rows = first_row + tl.arange(0, TILING.block_m)
    routes = tl.load(row_routes + rows, mask=rows < end, other=0)
    return expert, within // height * TILING.block_n, first_row, rows, routes, rows < end


@triton.jit
def _run_tile(tensors, tile, ROUTING: tl.constexpr, GEMM: tl.constexpr, TILING: tl.constexpr, ACTIVATION: tl.constexpr):
    inputs, weights, outputs = tensors
    expert, first_column, first_row, rows, routes, live = tile
    if ACTIVATION is None:
        sources, targets = rows, routes
    else:
        sources, targets = routes // ROUTING.top_k, rows
    # In 64 bits, since routes x width passes 2^31 in a large batch.
    source_tile = expert, first_column, first_row, sources.to(tl.int64), live
    values = multiply_tile(inputs, weights, source_tile, GEMM, TILING)
    if GEMM.parts == 2:
        gate, up = split_gated(values, GEMM, TILING)
        values = activate(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        values = activate(values, None, ACTIVATION)
    _store_tile(outputs, values, targets.to(tl.int64), live, first_column, GEMM, TILING)


@triton.jit
def _store_tile(outputs, values, rows, live, first_column, GEMM: tl.constexpr, TILING: tl.constexpr):
    pointer, scales = outputs
    columns = first_column + tl.arange(0, TILING.block_n)[None, :]
    mask = mask_below(live[:, None], columns, GEMM.columns, TILING.block_n)
    if scales is not None:
        values = values.to(tl.bfloat16).to(tl.float32)  # as if it had gone through memory, so all schedules agree
        if GEMM.scaling == "tensor":
            row_scales = tl.full((TILING.block_m,), tl.load(scales), tl.float32)
        else:  # the tile is exactly one group of columns that share a scale
            if GEMM.columns % TILING.block_n != 0:
                values = tl.where(columns < GEMM.columns, values, 0.0)
            row_scales = scale_of(tl.abs(values))
            GROUPS: tl.constexpr = (GEMM.columns + TILING.block_n - 1) // TILING.block_n
            tl.store(scales + rows * GROUPS + first_column // TILING.block_n, row_scales, mask=live)
        values = to_fp8(values, row_scales)
    tl.store(pointer + rows[:, None] * GEMM.columns + columns, values.to(pointer.dtype.element_ty), mask=mask)
