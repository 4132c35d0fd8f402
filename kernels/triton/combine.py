"""The weighted sum of each token's routes."""

import triton
import triton.language as tl
from moe_autotune.kernels.triton.overlap import wait_first, wait_late
from moe_autotune.kernels.triton.partial_sums import sum_splits
from moe_autotune.kernels.triton.routing import is_local, load_ids, load_one_id

COMBINE_COLUMNS = 1024
_COLUMNS = tl.constexpr(COMBINE_COLUMNS)
_LOADS_AT_ONCE = tl.constexpr(16)
_EARLY_SLOTS = tl.constexpr(16)  # under PDL, a token's local slots are noted in the bits of one number


def combine_registers(top_k: int, splits: int) -> int:
    """Room for all the loads that are unrolled. Left to itself, ptxas saves registers and keeps only two in flight."""
    loads = min(top_k * splits, _LOADS_AT_ONCE.value)
    return 32 + loads * (8 if splits > 1 else 4)


@triton.jit(
    do_not_specialize=["id_words", "weight_bytes", "first_expert", "wait"],
    do_not_specialize_on_alignment=["ids", "route_weights"],
)
def combine_routes(
    results,  # [R, splits, H]; the rows of other ranks' routes hold garbage
    route_rows,  # each local route's row in `results`, or None where that is its own number
    ids,
    id_words,
    route_weights,
    weight_bytes,  # of each: 4 for float32, or 2 for the output's type
    out,  # [T, H]
    first_expert,
    wait,  # see `overlap`
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    ROUTING: tl.constexpr,
):
    """Sums in float32 and in slot order, so every run gives the same bits. No race: each output has one program."""
    token = tl.program_id(0).to(tl.int64)
    NOTES_SLOTS: tl.constexpr = wait is not None and ROUTING.top_k <= _EARLY_SLOTS
    wait_first(wait)
    if NOTES_SLOTS:
        local_slots = _local_slots(ids, id_words, token, first_expert, wait, ROUTING)
    wait_late(wait)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for slot in tl.range(ROUTING.top_k, loop_unroll_factor=min(ROUTING.top_k, _LOADS_AT_ONCE // SPLITS)):
        route = token * ROUTING.top_k + slot
        if NOTES_SLOTS:
            local = (local_slots >> slot) & 1 != 0
        else:
            local = is_local(load_one_id(ids, id_words, route, None) - first_expert, ROUTING.experts)
        row = route
        if route_rows is not None:
            row = tl.load(route_rows + route).to(tl.int64)  # garbage for another rank's route, and then unused
        wanted = columns < tl.where(local, HIDDEN, 0)
        result = sum_splits(results + row * (SPLITS * HIDDEN) + columns, wanted, SPLITS, HIDDEN)
        share = _load_route_weights(route_weights, weight_bytes, route, out)
        total += result.to(tl.float32) * tl.where(local, share, 0.0)  # zero times garbage may be NaN
    tl.store(out + token * HIDDEN + columns, total.to(out.dtype.element_ty), mask=columns < HIDDEN)


@triton.jit
def _local_slots(ids, id_words, token, first_expert, wait, ROUTING: tl.constexpr):
    """A bit for each of the token's slots, set where its expert is local."""
    slots = tl.arange(0, _EARLY_SLOTS)
    experts = load_ids(ids, id_words, token * ROUTING.top_k + slots, slots < ROUTING.top_k, wait)
    local = is_local(experts - first_expert, ROUTING.experts)
    return tl.sum(local.to(tl.int32) << slots)


@triton.jit
def _load_route_weights(route_weights, weight_bytes, routes, out):
    """As float32. They are read in halves of 16 bits, which for a 16-bit weight are one and the same."""
    halves = weight_bytes // 2
    low_half = route_weights.to(tl.pointer_type(tl.uint16)) + routes * halves
    low, high = tl.load(low_half), tl.load(low_half + halves - 1)
    wide = ((high.to(tl.uint32) << 16) | low.to(tl.uint32)).to(tl.float32, bitcast=True)
    narrow = low.to(out.dtype.element_ty, bitcast=True).to(tl.float32)
    return tl.where(halves == 2, wide, narrow)
