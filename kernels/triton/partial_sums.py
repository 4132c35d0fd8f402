"""The end of an up GEMM with split-K. The activation is not linear, so it must wait for the whole sum."""

import triton
import triton.language as tl
from moe_autotune.kernels.triton.activation import activate
from moe_autotune.kernels.triton.epilogue import store_tile
from moe_autotune.kernels.triton.matmul import mask_below
from moe_autotune.kernels.triton.overlap import load_routing, wait_first, wait_late
from moe_autotune.kernels.triton.routing import is_local, load_ids

ACTIVATE_ROWS = 4
_ROWS = tl.constexpr(ACTIVATE_ROWS)


@triton.jit(
    do_not_specialize=["output_row_stride", "output_group_stride", "id_words", "num_routes", "first_expert", "wait"],
    do_not_specialize_on_alignment=["output_scales", "ids"],
)
def activate_partial_sums(
    partial_sums,  # float32 [R, splits, parts, I] by row
    outputs,  # [R, I] by row
    output_scales,  # only with FP8 outputs
    output_row_stride,  # of those scales
    output_group_stride,
    ids,
    id_words,
    row_ends,
    num_routes,
    first_expert,
    wait,  # see `overlap`
    ROUTING: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Sums the splits in order, so every run gives the same bits. No race: each output has one program."""
    wait_first(wait)
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    if ROUTING.sort:
        live = rows < load_routing(row_ends + ROUTING.experts - 1, None, None, wait)
    else:
        experts = load_ids(ids, id_words, rows, rows < num_routes, wait)
        live = is_local(experts - first_expert, ROUTING.experts)
    wait_late(wait)

    rows = rows.to(tl.int64)
    first_column = tl.program_id(1) * OUTPUT.block_n
    columns = first_column + tl.arange(0, OUTPUT.block_n)[None, :]
    mask = mask_below(live[:, None], columns, OUTPUT.columns, OUTPUT.block_n)
    SPLIT_STRIDE: tl.constexpr = PARTS * OUTPUT.columns
    pointers = partial_sums + rows[:, None] * (SPLITS * SPLIT_STRIDE) + columns
    gate = sum_splits(pointers, mask, SPLITS, SPLIT_STRIDE)
    up = None
    if PARTS == 2:
        up = sum_splits(pointers + OUTPUT.columns, mask, SPLITS, SPLIT_STRIDE)
    target = outputs, None, output_scales, output_row_stride, output_group_stride
    store_tile(target, activate(gate, up, ACTIVATION), (rows, live, 0, False, first_column), OUTPUT)


@triton.jit
def sum_splits(pointers, mask, SPLITS: tl.constexpr, STRIDE: tl.constexpr):
    total = tl.load(pointers, mask=mask, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(pointers + split * STRIDE, mask=mask, other=0.0)
    return total
