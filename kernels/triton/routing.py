"""From expert ids to tiles of rows that share an expert.

A route is one (token, slot) pair, numbered token x top_k + slot. A row is a route's place in the buffers between
the GEMMs. With the sort, local routes take rows 0, 1, ... in expert order, with no padding, and other ranks' routes
take none. Without it, a route's row is its own number.

Ids are int32 or int64, which one binary tells apart by `id_words`, the number of 32-bit words in each.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from moe_autotune.kernels.triton.overlap import await_earlier_kernels, load_routing
from moe_autotune.kernels.triton.schedule import MAX_UNSORTED_ROUTES

SORT_WARPS = 8
_SORT_LANES = tl.constexpr(32 * SORT_WARPS)
_SORT_DEPTH = tl.constexpr(16)  # loads in flight per lane
_UNSORTED_ROUTES = tl.constexpr(MAX_UNSORTED_ROUTES)


class RouteOrder(NamedTuple):
    top_k: int
    experts: int  # local ones
    expert_slots: int  # the next power of two
    sort: bool


@triton.jit
def is_local(experts, count):
    """For ids from which the rank's first expert has been subtracted."""
    return (experts >= 0) & (experts < count)


@triton.jit
def load_ids(ids, id_words, routes, mask, wait=None):
    """As int32. It is negative where the mask is off, or the id does not fit."""
    low_words = ids.to(tl.pointer_type(tl.int32)) + routes * id_words
    low = load_routing(low_words, mask, -1, wait)
    is_wide = tl.full(mask.shape, id_words, tl.int32) == 2
    high = load_routing(low_words + 1, mask & is_wide, 0, wait)
    return tl.where(high == 0, low, -1)


@triton.jit
def load_one_id(ids, id_words, route, wait):
    low_word = ids.to(tl.pointer_type(tl.int32)) + route * id_words
    last_word = load_routing(low_word + id_words - 1, None, None, wait)
    return tl.where(last_word * (id_words - 1) == 0, load_routing(low_word, None, None, wait), -1)


@triton.jit(do_not_specialize=["id_words", "num_routes", "first_expert"], do_not_specialize_on_alignment=["ids"])
def sort_routes(ids, id_words, row_ends, row_routes, route_rows, num_routes, first_expert, PDL: tl.constexpr):
    """A counting sort with one program per local expert, each of which reads every id twice.

    `route_rows`, unless it is None, gets the inverse of `row_routes`.

    No race: a program counts the routes of lower experts for itself, so it waits for nobody, and the rows of two
    experts never overlap. Within an expert, each lane fills a run of rows as long as its own count. There are no
    atomics, so nothing needs zeroing and the order is the same on every run.
    """
    await_earlier_kernels(PDL)
    expert = tl.program_id(0)
    lower = tl.zeros((_SORT_LANES,), tl.int32)
    own = tl.zeros((_SORT_LANES,), tl.int32)
    for start in range(0, num_routes, _SORT_DEPTH * _SORT_LANES):
        for index in tl.static_range(_SORT_DEPTH):
            experts = _lane_experts(ids, id_words, start + index * _SORT_LANES, num_routes, first_expert)
            lower += ((experts >= 0) & (experts < expert)).to(tl.int32)
            own += (experts == expert).to(tl.int32)
    first_row = tl.sum(lower)
    tl.store(row_ends + expert, first_row + tl.sum(own))

    rows = first_row + tl.cumsum(own) - own
    for start in range(0, num_routes, _SORT_DEPTH * _SORT_LANES):
        # All loads come before the first store, which the compiler would otherwise make each of them wait for.
        hits = tl.zeros((_SORT_LANES,), tl.int32)
        for index in tl.static_range(_SORT_DEPTH):
            experts = _lane_experts(ids, id_words, start + index * _SORT_LANES, num_routes, first_expert)
            hits |= (experts == expert).to(tl.int32) << index
        for index in tl.static_range(_SORT_DEPTH):
            hit = (hits >> index) & 1
            routes = tl.arange(0, _SORT_LANES) + start + index * _SORT_LANES
            tl.store(row_routes + rows, routes, mask=hit != 0)
            if route_rows is not None:
                tl.store(route_rows + routes, rows, mask=hit != 0)
            rows += hit


@triton.jit
def _lane_experts(ids, id_words, start, num_routes, first_expert):
    routes = tl.arange(0, _SORT_LANES) + start
    return load_ids(ids, id_words, routes, routes < num_routes) - first_expert


@triton.jit
def sorted_tiles(row_ends, wait, ROUTING: tl.constexpr, BLOCK_M: tl.constexpr):
    """Per expert, where its rows and its row tiles start and end; and the number of row tiles.

    Each GEMM works this out for itself, so the two may differ in BLOCK_M and the sort knows neither.
    """
    experts = tl.arange(0, ROUTING.expert_slots)
    real = experts < ROUTING.experts
    starts = load_routing(row_ends + experts - 1, real & (experts > 0), 0, wait)
    ends = load_routing(row_ends + experts, real, 0, wait)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    tile_ends = tl.cumsum(tiles)
    return (starts, ends, tile_ends - tiles, tile_ends), tl.sum(tiles)


@triton.jit
def find_sorted_tile(table, row_tile, BLOCK_M: tl.constexpr):
    """The expert of a row tile, its first row, and where the expert's rows end."""
    starts, ends, tile_starts, tile_ends = table
    holds = (tile_starts <= row_tile) & (row_tile < tile_ends)
    first_row = tl.sum(tl.where(holds, starts + (row_tile - tile_starts) * BLOCK_M, 0))
    return tl.sum((tile_ends <= row_tile).to(tl.int32)), first_row, tl.sum(tl.where(holds, ends, 0))


@triton.jit
def find_unsorted_tile(
    ids, id_words, num_routes, first_expert, route, wait, ROUTING: tl.constexpr, BLOCK_M: tl.constexpr
):
    """A route's expert, whether the route leads a tile, and which of the later routes share its expert.

    Of the routes of one local expert, every BLOCK_M-th leads a tile, so each is in exactly one.
    """
    routes = tl.arange(0, _UNSORTED_ROUTES)
    expert_id = load_one_id(ids, id_words, route, wait)
    same = load_ids(ids, id_words, routes, routes < num_routes, wait) == expert_id
    earlier = tl.sum((same & (routes < route)).to(tl.int32))
    expert = expert_id - first_expert
    return expert, is_local(expert, ROUTING.experts) & (earlier % BLOCK_M == 0), same & (routes >= route)


@triton.jit
def first_routes(chosen, BLOCK_M: tl.constexpr):
    """The numbers of the first BLOCK_M chosen routes, then -1."""
    places = tl.where(chosen, tl.cumsum(chosen.to(tl.int32)) - 1, -1)
    matches = places[None, :] == tl.arange(0, BLOCK_M)[:, None]
    return tl.max(tl.where(matches, tl.arange(0, _UNSORTED_ROUTES)[None, :], -1), axis=1)
