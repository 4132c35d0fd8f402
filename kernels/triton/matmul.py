"""The main loop: one tile of inputs times one expert's weights, with scales and bias."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_autotune.kernels.triton.quantize import scale_of, to_fp8
from moe_autotune.problem import FP8_BLOCK

_BLOCK = tl.constexpr(FP8_BLOCK)
_SCAN_COLUMNS = tl.constexpr(256)


class Operands(NamedTuple):
    """One GEMM's shapes and number formats."""

    columns: int
    depth: int
    gated: bool
    weight_rows: int  # gate rows, then up rows
    expert_stride: int
    row_stride: int
    depth_stride: int
    scaling: str  # none, tensor, channel or block
    raw_inputs: bool  # the weights are FP8, but the inputs are not yet
    tma_inputs: bool


@triton.jit
def multiply_tile(inputs, weights, tile, GEMM: tl.constexpr, TILING: tl.constexpr):
    """Float32 [block_m, block_n] twice: the gate and up products, or the one product and zeros.

    Rows that are not live and columns past the last hold anything at all. Neither reaches another value, because
    a row or column of a product depends only on that row or column of its operands.
    """
    values, scales = inputs
    expert, first_column, first_row, rows, live = tile
    STEPS: tl.constexpr = (GEMM.depth + TILING.block_k - 1) // TILING.block_k
    if TILING.swap_ab:
        first = _zeros(TILING.block_n, TILING.block_m)
    else:
        first = _zeros(TILING.block_m, TILING.block_n)
    second = first
    row_scales = _row_scales(values, scales, rows, live, GEMM, TILING)
    for step in range(STEPS):
        if GEMM.tma_inputs:
            block = values.load([first_row, step * TILING.block_k])
        else:
            block = _load_inputs(values, rows, live, step * TILING.block_k, GEMM.depth, TILING.block_k)
        step_scales = row_scales
        if GEMM.raw_inputs:
            if GEMM.scaling == "block":
                step_scales = scale_of(tl.abs(block.to(tl.float32)))
            block = to_fp8(block.to(tl.float32), step_scales)
        elif GEMM.scaling == "block":
            step_scales = tl.load(scales + rows * STEPS + step, mask=live, other=0.0)
        first = _accumulate(first, block, step_scales, weights, expert, first_column, step, 0, GEMM, TILING)
        if GEMM.gated:
            second = _accumulate(second, block, step_scales, weights, expert, first_column, step, 1, GEMM, TILING)
    first = _finish(first, row_scales, weights, expert, first_column, 0, GEMM, TILING)
    if GEMM.gated:
        second = _finish(second, row_scales, weights, expert, first_column, 1, GEMM, TILING)
    return first, second


@triton.jit
def mask_below(mask, indices, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """`mask & (indices < SIZE)`, with the comparison compiled out where blocks divide the size."""
    if SIZE % BLOCK != 0:
        mask = mask & (indices < SIZE)
    return mask


@triton.jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Triton 3.6 cannot pass `tl.zeros` a shape made of a named tuple's fields."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _load_inputs(values, rows, live, start, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr):
    depths = tl.arange(0, BLOCK_K)[None, :]
    mask = mask_below(live[:, None], start + depths, DEPTH, BLOCK_K)
    return tl.load(values + rows[:, None] * DEPTH + depths + start, mask=mask, other=0.0)


@triton.jit
def _row_scales(values, scales, rows, live, GEMM: tl.constexpr, TILING: tl.constexpr):
    """The input scales that hold for a whole row; ones where there are none."""
    if GEMM.scaling == "tensor":
        result = tl.full((TILING.block_m,), tl.load(scales), tl.float32)
    elif GEMM.scaling != "channel":
        result = tl.full((TILING.block_m,), 1.0, tl.float32)
    elif GEMM.raw_inputs:
        largest = _zeros(TILING.block_m, _SCAN_COLUMNS)
        for start in tl.range(0, GEMM.depth, _SCAN_COLUMNS, num_stages=1, loop_unroll_factor=2):
            block = _load_inputs(values, rows, live, start, GEMM.depth, _SCAN_COLUMNS.value)
            largest = tl.maximum(largest, tl.abs(block.to(tl.float32)))
        result = scale_of(largest)
    else:
        result = tl.load(scales + rows, mask=live, other=0.0)
    return result


@triton.jit
def _accumulate(
    total,
    block,
    scales,
    weights,
    expert,
    first_column,
    step,
    HALF: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
):
    weight, weight_scales, _ = weights
    matrix = _load_weights(weight, expert, first_column, step * TILING.block_k, HALF, GEMM, TILING)
    if TILING.swap_ab:
        left, right = matrix, tl.trans(block)
    else:
        left, right = block, tl.trans(matrix)
    if GEMM.scaling == "block":
        # The two scales meet first: one multiplication per row, then one fused multiply-add per value.
        factors = _spread(scales, TILING.swap_ab) * _block_scales(
            weight_scales, expert, first_column, step, HALF, GEMM, TILING
        )
        total += tl.dot(left, right) * factors
    elif not TILING.fast_accumulate:
        total += tl.dot(left, right) * _spread(scales, TILING.swap_ab)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _spread(vector, ACROSS: tl.constexpr):
    return vector[None, :] if ACROSS else vector[:, None]


@triton.jit
def _load_weights(weight, expert, first_column, start, HALF: tl.constexpr, GEMM: tl.constexpr, TILING: tl.constexpr):
    """[block_n, block_k], with zeros past the depth."""
    first_row = HALF * GEMM.columns + first_column
    if TILING.tma:
        matrix = weight.load([expert * GEMM.weight_rows + first_row, start])
    else:
        columns, depths = tl.arange(0, TILING.block_n)[:, None], tl.arange(0, TILING.block_k)[None, :]
        weight += _offset(expert, GEMM.expert_stride) + _offset(first_row, GEMM.row_stride)
        pointers = weight + (_offset(columns, GEMM.row_stride) + _offset(depths, GEMM.depth_stride))
        pointers += _offset(start, GEMM.depth_stride)
        if GEMM.columns % TILING.block_n == 0 and GEMM.depth % TILING.block_k == 0:
            matrix = tl.load(pointers)
        else:
            mask = mask_below(first_column + columns < GEMM.columns, start + depths, GEMM.depth, TILING.block_k)
            matrix = tl.load(pointers, mask=mask, other=0.0)
    return matrix


@triton.jit
def _offset(index, STRIDE: tl.constexpr):
    return tl.cast(index, tl.int64) * STRIDE


@triton.jit
def _block_scales(scales, expert, first_column, step, HALF: tl.constexpr, GEMM: tl.constexpr, TILING: tl.constexpr):
    """One scale for the whole tile, unless the up rows start inside a block and the tile may span two."""
    STEPS: tl.constexpr = (GEMM.depth + _BLOCK - 1) // _BLOCK
    first_row = HALF * GEMM.columns + first_column
    scales += _offset(expert, (GEMM.weight_rows + _BLOCK - 1) // _BLOCK * STEPS) + step
    if HALF * GEMM.columns % TILING.block_n == 0:
        result = tl.load(scales + first_row // _BLOCK * STEPS)
    else:
        rows = tl.minimum(first_row + tl.arange(0, TILING.block_n), GEMM.weight_rows - 1)
        result = _spread(tl.load(scales + rows // _BLOCK * STEPS), not TILING.swap_ab)
    return result


@triton.jit
def _finish(
    total, row_scales, weights, expert, first_column, HALF: tl.constexpr, GEMM: tl.constexpr, TILING: tl.constexpr
):
    _, scales, bias = weights
    if TILING.swap_ab:
        total = tl.trans(total)
    columns = first_column + tl.arange(0, TILING.block_n)
    channels = _offset(expert, GEMM.weight_rows) + HALF * GEMM.columns + columns
    if GEMM.scaling == "tensor" or GEMM.scaling == "channel":
        if TILING.fast_accumulate:
            total *= row_scales[:, None]
        if GEMM.scaling == "tensor":
            total *= tl.load(scales + expert)
        else:
            total *= tl.load(scales + channels, mask=columns < GEMM.columns, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + channels, mask=columns < GEMM.columns, other=0.0).to(tl.float32)[None, :]
    return total
