"""The main loop: one tile of inputs times one expert's weights, with scales and bias.

A gated GEMM's tile holds gate and up rows, so that one wide multiplication serves both. Where it can, it loads them in
alternation, which leaves each gate value in the same thread as its up value.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.kernels.triton.overlap import prefetch
from moe_autotune.kernels.triton.quantize import scale_of, to_fp8

_BLOCK = tl.constexpr(FP8_BLOCK)
_SCAN_COLUMNS = tl.constexpr(256)
_LINE_BITS = tl.constexpr(1024)
_PREFETCHED_LINES = tl.constexpr(8)  # of each weight row: about as much as a decode tile's pipeline holds


class Operands(NamedTuple):
    """One GEMM's shapes and number formats."""

    is_up: bool
    columns: int
    depth: int
    parts: int  # weight rows per column: 2 when gated, the gate rows first
    expert_stride: int
    row_stride: int
    depth_stride: int
    scaling: str  # none, tensor, channel or block
    raw_inputs: bool  # the weights are FP8, but the inputs are not yet
    tma_inputs: bool
    alternating: bool  # a tile's gate and up rows take turns; otherwise its gate rows come first


@triton.jit
def multiply_tile(inputs, weights, tile, GEMM: tl.constexpr, TILING: tl.constexpr):
    """Float32 [block_m, block_n x parts], summed over this program's split of the depth.

    Rows that are not live and columns past the last hold anything at all. Neither reaches another value, because
    a row or column of a product depends only on that row or column of its operands.
    """
    values, scales, scale_row_stride, scale_group_stride = inputs
    weight, weight_scales, _ = weights
    expert, first_column, first_row, rows, live = tile
    STEPS: tl.constexpr = (GEMM.depth + TILING.block_k - 1) // TILING.block_k // TILING.split_k
    HEIGHT: tl.constexpr = TILING.block_m
    WIDTH: tl.constexpr = TILING.block_n * GEMM.parts
    total = tl.zeros((WIDTH, HEIGHT), tl.float32) if TILING.swap_ab else tl.zeros((HEIGHT, WIDTH), tl.float32)
    row_scales = _row_scales(inputs, rows, live, GEMM, HEIGHT)
    # Given a stage count, Triton loads the scales ahead too, through shared memory.
    STAGES: tl.constexpr = TILING.stages if HEIGHT < 64 or TILING.scales_ahead else None
    first_step = _split(TILING) * STEPS
    for index in tl.range(STEPS, num_stages=STAGES, warp_specialize=TILING.warp_specialize and not TILING.strided):
        step = first_step + index
        start = step * TILING.block_k
        if GEMM.tma_inputs:
            block = values.load([first_row, start])
        else:
            block = _load_inputs(values, rows, live, start, GEMM.depth, TILING.block_k)
        step_scales = row_scales
        if GEMM.raw_inputs:
            if GEMM.scaling == "block":
                step_scales = scale_of(tl.abs(block.to(tl.float32)))
            block = to_fp8(block.to(tl.float32), step_scales)
        elif GEMM.scaling == "block":
            group_offset = tl.cast(step, tl.int64) * scale_group_stride
            step_scales = tl.load(scales + rows * scale_row_stride + group_offset, mask=live, other=0.0)
        factors = _spread(step_scales, TILING.swap_ab)
        if GEMM.scaling == "block":
            # The two scales meet first: a few multiplications per thread, then one fused multiply-add per value.
            factors *= _block_scales(weight_scales, expert, first_column, step, GEMM, TILING)
        matrix = _load_weights(weight, expert, first_column, start, GEMM, TILING)
        left, right = (matrix, tl.trans(block)) if TILING.swap_ab else (block, matrix)
        if GEMM.scaling == "block" or not TILING.fast_accumulate:
            total += tl.dot(left, right) * factors
        else:
            total = tl.dot(left, right, total)
    return _finish(
        tl.trans(total) if TILING.swap_ab else total, row_scales, weights, expert, first_column, GEMM, TILING
    )


@triton.jit
def prefetch_weights(weight, tile, GEMM: tl.constexpr, TILING: tl.constexpr):
    """Starts the tile's first weights on their way to L2. They depend on no kernel, unlike its inputs."""
    if GEMM.depth_stride == 1 and TILING.block_m < 64:  # a tall tile has no registers to spare, and less to gain
        expert, first_column = tile[0], tile[1]
        SPLIT_DEPTH: tl.constexpr = GEMM.depth // TILING.split_k
        LINE: tl.constexpr = _LINE_BITS // weight.dtype.element_ty.primitive_bitwidth
        rows, real = _weight_rows(first_column, GEMM, TILING)
        rows = first_column + tl.where(real, rows, 0)
        depths = tl.minimum(tl.arange(0, _PREFETCHED_LINES) * LINE, SPLIT_DEPTH - 1)
        weight += _offset(expert, GEMM.expert_stride) + _split(TILING) * SPLIT_DEPTH
        prefetch(weight + _offset(rows, GEMM.row_stride)[:, None] + depths[None, :])


@triton.jit
def _split(TILING: tl.constexpr):
    """Which part of the depth this program sums."""
    return tl.program_id(1) if TILING.split_k > 1 else 0


@triton.jit
def mask_below(mask, indices, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`mask & (indices < SIZE)`, with the comparison compiled out where blocks divide the size."""
    if SIZE % BLOCK != 0:
        mask = mask & (indices < SIZE)
    return mask


@triton.jit
def _spread(vector, ACROSS: tl.constexpr):
    return vector[None, :] if ACROSS else vector[:, None]


@triton.jit
def _load_inputs(values, rows, live, start, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr):
    depths = tl.arange(0, BLOCK_K)[None, :]
    mask = mask_below(live[:, None], depths + start, DEPTH, BLOCK_K)
    return tl.load(values + rows[:, None] * DEPTH + depths + start, mask=mask, other=0.0)


@triton.jit
def _row_scales(inputs, rows, live, GEMM: tl.constexpr, HEIGHT: tl.constexpr):
    """The input scales that hold for a whole row; ones where there are none."""
    values, scales, scale_row_stride, _ = inputs
    if GEMM.scaling == "tensor":
        result = tl.full((HEIGHT,), tl.load(scales), tl.float32)
    elif GEMM.scaling != "channel":
        result = tl.full((HEIGHT,), 1.0, tl.float32)
    elif GEMM.raw_inputs:
        largest = tl.zeros((HEIGHT, _SCAN_COLUMNS), tl.float32)
        for start in tl.range(0, GEMM.depth, _SCAN_COLUMNS, num_stages=1, loop_unroll_factor=2):
            block = _load_inputs(values, rows, live, start, GEMM.depth, _SCAN_COLUMNS.value)
            largest = tl.maximum(largest, tl.abs(block.to(tl.float32)))
        result = scale_of(largest)
    else:
        result = tl.load(scales + rows * scale_row_stride, mask=live, other=0.0)
    return result


@triton.jit
def _columns_and_parts(GEMM: tl.constexpr, TILING: tl.constexpr):
    """For each of a tile's weight rows: which of the tile's columns it makes, and 0 for a gate row or 1 for up."""
    places = tl.arange(0, TILING.block_n * GEMM.parts)
    if GEMM.alternating:
        columns, parts = places // GEMM.parts, places % GEMM.parts
    else:
        columns, parts = places % TILING.block_n, places // TILING.block_n
    return columns, parts


@triton.jit
def _weight_rows(first_column, GEMM: tl.constexpr, TILING: tl.constexpr):
    """For each of a tile's weight rows: how far it lies past row `first_column`, and whether it exists."""
    columns, parts = _columns_and_parts(GEMM, TILING)
    return columns + parts * GEMM.columns, first_column + columns < GEMM.columns


@triton.jit
def split_gated(values, GEMM: tl.constexpr, TILING: tl.constexpr):
    """The gate and up values of a gated GEMM's tile."""
    if GEMM.alternating:
        pairs = values.reshape(TILING.block_m, TILING.block_n, 2)
    else:
        pairs = values.reshape(TILING.block_m, 2, TILING.block_n).permute(0, 2, 1)
    return pairs.split()


@triton.jit
def _load_weights(weight, expert, first_column, start, GEMM: tl.constexpr, TILING: tl.constexpr):
    """[block_k, block_n x parts], or with swap-AB its transpose. It has zeros outside the matrix."""
    # Triton pipelines the loads of a transposed matrix only if the tile is loaded the way that it lies.
    DEPTH_FIRST: tl.constexpr = GEMM.depth_stride != 1 and not TILING.swap_ab
    if not TILING.tma:
        rows, real = _weight_rows(first_column, GEMM, TILING)
        depths = _spread(tl.arange(0, TILING.block_k), not DEPTH_FIRST)
        weight += _offset(expert, GEMM.expert_stride) + _offset(first_column, GEMM.row_stride)
        pointers = weight + (_offset(_spread(rows, DEPTH_FIRST), GEMM.row_stride) + _offset(depths, GEMM.depth_stride))
        pointers += _offset(start, GEMM.depth_stride)
        if GEMM.columns % TILING.block_n == 0 and GEMM.depth % TILING.block_k == 0:
            matrix = tl.load(pointers)
        else:
            mask = mask_below(_spread(real, DEPTH_FIRST), depths + start, GEMM.depth, TILING.block_k)
            matrix = tl.load(pointers, mask=mask, other=0.0)
    elif GEMM.parts == 2:
        matrix = weight.load([expert, 0, first_column, start]).reshape(2 * TILING.block_n, TILING.block_k)
    else:
        matrix = weight.load([expert, first_column, start]).reshape(TILING.block_n, TILING.block_k)
    return matrix if TILING.swap_ab or DEPTH_FIRST else tl.trans(matrix)


@triton.jit
def _offset(index, STRIDE: tl.constexpr):
    return tl.cast(index, tl.int64) * STRIDE


@triton.jit
def _block_scales(scales, expert, first_column, step, GEMM: tl.constexpr, TILING: tl.constexpr):
    """The scale of each of the tile's weight rows, spread to multiply their products."""
    STEPS: tl.constexpr = (GEMM.depth + _BLOCK - 1) // _BLOCK
    scales += _offset(expert, (GEMM.parts * GEMM.columns + _BLOCK - 1) // _BLOCK * STEPS) + step
    result = tl.load(scales + first_column // _BLOCK * STEPS)  # block_n divides a block, so one scale serves
    if GEMM.parts == 2:
        columns, parts = _columns_and_parts(GEMM, TILING)
        first_up_row = first_column + GEMM.columns
        up = tl.load(scales + first_up_row // _BLOCK * STEPS)
        if GEMM.columns % TILING.block_n != 0:  # the tile's up rows may run on into the next block
            last_up_row = tl.minimum(first_up_row + TILING.block_n, 2 * GEMM.columns) - 1
            later = tl.load(scales + last_up_row // _BLOCK * STEPS)
            up = tl.where(first_up_row % _BLOCK + _spread(columns, not TILING.swap_ab) < _BLOCK, up, later)
        result = tl.where(_spread(parts, not TILING.swap_ab) == 0, result, up)
    return result


@triton.jit
def _finish(total, row_scales, weights, expert, first_column, GEMM: tl.constexpr, TILING: tl.constexpr):
    _, scales, bias = weights
    rows, real = _weight_rows(first_column, GEMM, TILING)
    channels = _offset(expert, GEMM.parts * GEMM.columns) + first_column + rows
    if GEMM.scaling == "tensor" or GEMM.scaling == "channel":
        if TILING.fast_accumulate:
            total *= row_scales[:, None]
        if GEMM.scaling == "tensor":
            total *= tl.load(scales + expert)
        else:
            total *= tl.load(scales + channels, mask=real, other=0.0)[None, :]
    if bias is not None:
        if TILING.split_k > 1:
            real &= tl.full(real.shape, tl.program_id(1), tl.int32) == 0
        total += tl.load(bias + channels, mask=real, other=0.0).to(tl.float32)[None, :]
    return total
