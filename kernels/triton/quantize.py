"""GEMM inputs to FP8, as `quantization.round_input` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl
from moe_autotune.core.formats import rounding
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.kernels.triton.overlap import await_earlier_kernels
from moe_autotune.kernels.triton.routing import is_local, load_ids

TILE_BLOCKS = 32  # of 128 values, from as many rows as that takes
_E4M3_MAX = tl.constexpr(rounding.E4M3_MAX)
_SMALLEST_AMAX = tl.constexpr(rounding.SMALLEST_AMAX)
_BLOCK = tl.constexpr(FP8_BLOCK)


class Rows(NamedTuple):
    """What `quantize_rows` is given."""

    depth: int
    scaling: str  # tensor, channel or block
    routes_per_row: int  # 0 for sorted rows, which are all local
    route_slots: int  # the next power of two
    experts: int
    tile_rows: int
    tile_blocks: int


@triton.jit
def scale_of(magnitudes):
    """One scale for each run along the last axis of a float32 tile of magnitudes."""
    return tl.maximum(tl.max(magnitudes, axis=-1), _SMALLEST_AMAX) / _E4M3_MAX


@triton.jit
def to_fp8(values, scales):
    """A float32 tile over scales as `scale_of` shapes them. The conversion rounds to nearest and saturates."""
    return (values * tl.expand_dims(1 / scales, -1)).to(tl.float8e4nv)


@triton.jit(
    do_not_specialize=["scale_row_stride", "scale_group_stride", "id_words", "num_rows", "first_expert"],
    do_not_specialize_on_alignment=["ids", "scales"],
)
def quantize_rows(
    values,
    fp8,
    scales,
    scale_row_stride,
    scale_group_stride,
    ids,
    id_words,
    row_ends,
    num_rows,
    first_expert,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    """`values` [rows, depth] to `fp8`, skipping the rows that no local expert reads.

    `scales` is written, but for a calibrated scale per tensor, which is read. No race: each row has one program.
    """
    await_earlier_kernels(PDL)
    outputs = fp8, scales, scale_row_stride, scale_group_stride
    if ROWS.routes_per_row == 0:
        num_rows = tl.load(row_ends + ROWS.experts - 1)
    for first_row in range(tl.program_id(0) * ROWS.tile_rows, num_rows, tl.num_programs(0) * ROWS.tile_rows):
        rows = (tl.arange(0, ROWS.tile_rows) + first_row).to(tl.int64)[:, None]
        live = rows < num_rows
        if ROWS.routes_per_row == 0:
            _quantize_tile(values, outputs, rows, live, ROWS)
        else:
            slots = tl.arange(0, ROWS.route_slots)[None, :]
            experts = load_ids(ids, id_words, rows * ROWS.routes_per_row + slots, live & (slots < ROWS.routes_per_row))
            local_routes = tl.sum(is_local(experts - first_expert, ROWS.experts).to(tl.int32), axis=1)
            if tl.sum(local_routes) > 0:
                _quantize_tile(values, outputs, rows, local_routes[:, None] > 0, ROWS)


@triton.jit
def _quantize_tile(values, outputs, rows, live, ROWS: tl.constexpr):
    fp8, scales, row_stride, group_stride = outputs
    BLOCKS: tl.constexpr = (ROWS.depth + _BLOCK - 1) // _BLOCK
    if ROWS.scaling == "tensor":
        row_scales = tl.full((ROWS.tile_rows, 1), tl.load(scales), tl.float32)
    elif ROWS.scaling == "channel":
        largest = tl.full((ROWS.tile_rows, ROWS.tile_blocks), 0.0, tl.float32)
        for start in range(0, BLOCKS, ROWS.tile_blocks):
            largest = tl.maximum(largest, tl.max(tl.abs(_load_blocks(values, rows, live, start, ROWS)[0]), axis=2))
        row_scales = scale_of(largest)[:, None]
        tl.store(scales + rows * row_stride, row_scales, mask=live)
    for start in range(0, BLOCKS, ROWS.tile_blocks):
        tile, blocks, offsets, inside = _load_blocks(values, rows, live, start, ROWS)
        if ROWS.scaling == "block":
            block_scales = scale_of(tl.abs(tile))
            places = rows * row_stride + blocks.to(tl.int64) * group_stride
            tl.store(scales + places, block_scales, mask=live & (blocks < BLOCKS))
        else:
            block_scales = row_scales
        tl.store(fp8 + offsets, to_fp8(tile, block_scales), mask=inside)


@triton.jit
def _load_blocks(values, rows, live, start, ROWS: tl.constexpr):
    """Float32 [tile_rows, tile_blocks, 128], with the blocks' numbers, the values' offsets and their mask."""
    blocks = tl.arange(0, ROWS.tile_blocks)[None, :] + start
    columns = blocks[:, :, None] * _BLOCK + tl.arange(0, _BLOCK)[None, None, :]
    offsets, inside = rows[:, :, None] * ROWS.depth + columns, live[:, :, None] & (columns < ROWS.depth)
    return tl.load(values + offsets, mask=inside, other=0.0).to(tl.float32), blocks, offsets, inside
