"""The weighted sum of each token's routes."""

import triton
import triton.language as tl
from moe_autotune.kernels.triton.overlap import await_earlier_kernels
from moe_autotune.kernels.triton.routing import is_local, load_ids

COMBINE_COLUMNS = 1024
_COLUMNS = tl.constexpr(COMBINE_COLUMNS)
_SLOTS_AT_ONCE = tl.constexpr(16)


@triton.jit(
    do_not_specialize=["id_words", "weight_bytes", "first_expert"],
    do_not_specialize_on_alignment=["ids", "route_weights"],
)
def combine_routes(
    results,  # [R, H]; the rows of other ranks' routes hold garbage
    ids,
    id_words,
    route_weights,
    weight_bytes,  # of each: 4 for float32, or 2 for the output's type
    out,  # [T, H]
    first_expert,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Sums in float32 and in slot order, so every run gives the same bits. No race: each output has one program."""
    await_earlier_kernels(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < HIDDEN
    total = tl.zeros((_COLUMNS,), tl.float32)
    for slot in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, _SLOTS_AT_ONCE)):
        route = token * TOP_K + slot
        routes = route + tl.arange(0, 1)  # a vector, which the interpreter needs of a mask
        local = is_local(load_ids(ids, id_words, routes, routes >= 0) - first_expert, EXPERTS)
        # Both factors are masked: zero times garbage may be NaN.
        result = tl.load(results + route * HIDDEN + columns, mask=inside & local, other=0.0)
        total += result.to(tl.float32) * _load_weights(route_weights, weight_bytes, routes, local, out)
    tl.store(out + token * HIDDEN + columns, total.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _load_weights(route_weights, weight_bytes, routes, mask, out):
    widths = tl.full(mask.shape, weight_bytes, tl.int32)
    wide = tl.load(route_weights.to(tl.pointer_type(tl.float32)) + routes, mask=mask & (widths == 4), other=0.0)
    narrow = tl.load(route_weights.to(out.dtype) + routes, mask=mask & (widths == 2), other=0.0)
    return wide + narrow.to(tl.float32)
