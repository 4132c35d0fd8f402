"""Where batches are cut, and what becomes of their scales."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.backends.flashinfer_cutlass.packing import swizzle_scales
from moe_autotune.engines.plugin.cutting import Cutter, can_cut_scales, cut_scales


@given(st.integers(1, 40), st.lists(st.integers(1, 20_000), min_size=1, max_size=4))
def test_pieces_cover_the_batch_from_tile_edges_and_the_first_that_is_cut_shows_a_full_one(tiles, sizes):
    cutter, largest = Cutter(128 * tiles), 0
    for tokens in sizes:
        pieces = cutter.cut(tokens)
        assert [rows.start for rows in pieces] + [tokens] == [0] + [rows.stop for rows in pieces]
        assert all(rows.start % 128 == 0 and rows.start < rows.stop for rows in pieces)
        assert len(pieces) == -(-tokens // cutter.piece_tokens)
        largest = max(largest, *(rows.stop - rows.start for rows in pieces))
    assert largest == min(max(sizes), cutter.piece_tokens)


@given(st.integers(1, 1000), st.integers(1, 5000))
def test_a_stored_size_that_is_no_multiple_of_a_tile_is_still_cut_at_tile_edges(stored_tokens, tokens):
    cutter = Cutter(stored_tokens)
    for _ in ("first batch", "later ones"):
        pieces = cutter.cut(tokens)
        assert sum(rows.stop - rows.start for rows in pieces) == tokens
        assert all(rows.start % 128 == 0 and rows.stop - rows.start <= max(stored_tokens, 128) for rows in pieces)


LAYOUTS = {
    "by row": lambda scales: scales.contiguous(),
    "by column": lambda scales: scales.t().contiguous().t(),
    "flat": lambda scales: scales.flatten(),
    "swizzled": lambda scales: swizzle_scales(scales[None])[0],
    "swizzled and flat": lambda scales: swizzle_scales(scales[None]).flatten(),
}


@pytest.mark.parametrize("tokens", [192, 256, 300])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pieces_scales_are_those_that_it_would_have_had_alone(layout, tokens):
    lay_out, is_swizzled = LAYOUTS[layout], "swizzled" in layout
    scales = torch.randint(1, 255, (tokens, 22), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert can_cut_scales(lay_out(scales), tokens, is_swizzled)
    for rows in Cutter(128).cut(tokens):
        part, alone = cut_scales(lay_out(scales), rows, tokens, is_swizzled), lay_out(scales[rows])
        assert torch.equal(part, alone) and part.stride() == alone.stride()


def test_one_scale_is_shared_and_scales_of_another_shape_are_refused():
    one = torch.ones(())
    assert cut_scales(one, slice(128, 200), 200, False) is one
    assert not can_cut_scales(torch.ones(8), 200, False)
    assert not can_cut_scales(torch.ones(4, 200), 200, False)
