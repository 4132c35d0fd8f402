"""GEMM inputs to FP8, as `quantization.round_input` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_autotune.kernels import quantization
from moe_autotune.kernels.triton.overlap import await_earlier_kernels
from moe_autotune.kernels.triton.routing import is_local
from moe_autotune.problem import FP8_BLOCK

_E4M3_MAX = tl.constexpr(quantization.E4M3_MAX)
_SMALLEST_AMAX = tl.constexpr(quantization.SMALLEST_AMAX)
_BLOCK = tl.constexpr(FP8_BLOCK)
_BLOCKS_AT_ONCE = tl.constexpr(32)


class Rows(NamedTuple):
    """What `quantize_rows` is given."""

    depth: int
    scaling: str  # tensor, channel or block
    routes_per_row: int  # 0 for sorted rows, which are all local
    route_slots: int  # the next power of two
    experts: int


@triton.jit
def scale_of(magnitudes):
    """One scale for each row of a float32 tile of magnitudes."""
    return tl.maximum(tl.max(magnitudes, axis=1), _SMALLEST_AMAX) / _E4M3_MAX


@triton.jit
def to_fp8(values, scales):
    """A float32 tile over one scale per row. The conversion rounds to nearest and saturates."""
    return (values * (1 / scales)[:, None]).to(tl.float8e4nv)


@triton.jit(do_not_specialize=["num_rows", "first_expert"], do_not_specialize_on_alignment=["ids", "scales"])
def quantize_rows(values, fp8, scales, ids, row_ends, num_rows, first_expert, ROWS: tl.constexpr, PDL: tl.constexpr):
    """`values` [rows, depth] to `fp8`, skipping the rows that no local expert reads.

    `scales` is written, but for a calibrated scale per tensor, which is read. No race: each row has one program.
    """
    await_earlier_kernels(PDL)
    if ROWS.routes_per_row == 0:
        num_rows = tl.load(row_ends + ROWS.experts - 1)
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        if ROWS.routes_per_row == 0 or _has_local_route(ids, row, first_expert, ROWS):
            _quantize_row(values, fp8, scales, tl.cast(row, tl.int64), ROWS)


@triton.jit
def _has_local_route(ids, row, first_expert, ROWS: tl.constexpr):
    slots = tl.arange(0, ROWS.route_slots)
    experts = tl.load(ids + row * ROWS.routes_per_row + slots, mask=slots < ROWS.routes_per_row, other=-1)
    return tl.sum(is_local(experts - first_expert, ROWS.experts).to(tl.int32)) > 0


@triton.jit
def _quantize_row(values, fp8, scales, row, ROWS: tl.constexpr):
    BLOCKS: tl.constexpr = (ROWS.depth + _BLOCK - 1) // _BLOCK
    values += row * ROWS.depth
    fp8 += row * ROWS.depth
    if ROWS.scaling == "tensor":
        scale = tl.load(scales)
    elif ROWS.scaling == "channel":
        largest = tl.zeros((_BLOCKS_AT_ONCE, _BLOCK), tl.float32)
        for start in range(0, BLOCKS, _BLOCKS_AT_ONCE):
            tile = _load_blocks(values, start, ROWS.depth)[2]
            largest = tl.maximum(largest, tl.abs(tile))
        scale = tl.max(scale_of(largest))
        tl.store(scales + row, scale)
    for start in range(0, BLOCKS, _BLOCKS_AT_ONCE):
        blocks, columns, tile = _load_blocks(values, start, ROWS.depth)
        if ROWS.scaling == "block":
            block_scales = scale_of(tl.abs(tile))
            tl.store(scales + row * BLOCKS + blocks, block_scales, mask=blocks < BLOCKS)
        else:
            block_scales = tl.full((_BLOCKS_AT_ONCE,), scale, tl.float32)
        tl.store(fp8 + columns, to_fp8(tile, block_scales), mask=columns < ROWS.depth)


@triton.jit
def _load_blocks(values, start, DEPTH: tl.constexpr):
    blocks = tl.arange(0, _BLOCKS_AT_ONCE) + start
    columns = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return blocks, columns, tl.load(values + columns, mask=columns < DEPTH, other=0.0).to(tl.float32)
