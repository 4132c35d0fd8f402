"""Storing a finished float32 tile: rounded or quantized, whole or in subtiles, by pointers or TMA."""

from typing import NamedTuple

import triton
import triton.language as tl
from moe_autotune.kernels.triton.matmul import mask_below
from moe_autotune.kernels.triton.quantize import scale_of, to_fp8


class Output(NamedTuple):
    """The matrix that a kernel writes, and how."""

    columns: int
    scaling: str  # tensor, channel or block, where the matrix is FP8
    block_n: int
    subtiles: int = 1


@triton.jit
def store_tile(outputs, values, place, OUTPUT: tl.constexpr):
    """Only live rows and real columns are written.

    TMA clips a tile at the matrix's edges, but knows nothing of where an expert's rows end. So it stores only a tile
    whose rows are all live, and an expert's short last tile goes through pointers.
    """
    pointer, descriptor, scales, _, _ = outputs
    rows, live, first_row, is_full, first_column = place
    if scales is not None:
        values = _quantize(outputs, values, rows, live, first_column, OUTPUT)
    COUNT: tl.constexpr = OUTPUT.subtiles
    WIDTH: tl.constexpr = OUTPUT.block_n // COUNT
    subtiles = _cut(values, COUNT)
    for index in tl.static_range(COUNT):
        subtile = subtiles[index].to(pointer.dtype.element_ty)
        column = first_column + index * WIDTH
        if descriptor is None:
            _store_rows(pointer, subtile, rows, live, column, OUTPUT)
        elif is_full:
            descriptor.store([first_row, column], subtile)
        else:
            _store_rows(pointer, subtile, rows, live, column, OUTPUT)


@triton.jit
def _store_rows(pointer, values, rows, live, first_column, OUTPUT: tl.constexpr):
    columns = first_column + tl.arange(0, OUTPUT.block_n // OUTPUT.subtiles)[None, :]
    mask = mask_below(live[:, None], columns, OUTPUT.columns, OUTPUT.block_n)
    pointers = pointer + rows[:, None] * OUTPUT.columns + columns
    tl.store(pointers, values, mask=mask)


@triton.jit
def _quantize(outputs, values, rows, live, first_column, OUTPUT: tl.constexpr):
    """The tile in FP8. Its scales are stored, but for a calibrated one, which is read."""
    _, _, scales, row_stride, group_stride = outputs
    values = values.to(tl.bfloat16).to(tl.float32)  # as if it had gone through memory, so all schedules agree
    if OUTPUT.scaling == "tensor":
        row_scales = tl.full(rows.shape, tl.load(scales), tl.float32)
    else:  # the tile is exactly one group of columns that share a scale
        if OUTPUT.columns % OUTPUT.block_n != 0:
            columns = first_column + tl.arange(0, OUTPUT.block_n)[None, :]
            values = tl.where(columns < OUTPUT.columns, values, 0.0)
        row_scales = scale_of(tl.abs(values))
        group = tl.cast(first_column // OUTPUT.block_n, tl.int64)
        tl.store(scales + rows * row_stride + group * group_stride, row_scales, mask=live)
    return to_fp8(values, row_scales)


@triton.jit
def _cut(values, COUNT: tl.constexpr):
    """A tile as 1, 2 or 4 runs of its columns, from left to right."""
    if COUNT == 1:
        return (values,)
    elif COUNT == 2:  # noqa: RET505 - Triton compiles whatever follows a return
        return _halves(values)
    else:
        left, right = _halves(values)
        first, second = _halves(left)
        third, fourth = _halves(right)
        return first, second, third, fourth


@triton.jit
def _halves(values):
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
