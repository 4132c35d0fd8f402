from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.buckets import MAX_TOKENS, bucket_index, bucket_ladder, even_pieces


def test_the_ladder_is_flashinfers():
    assert bucket_ladder(8192) == (
        *(1, 2, 4, 8, 16, 32, 64, 128, 256),
        *(512, 768, 1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096, 8192),
    )


@given(st.integers(1, MAX_TOKENS), st.integers(0, 2 * MAX_TOKENS))
def test_buckets_rise_to_the_cap_and_a_batch_takes_the_next_one_up(cap, tokens):
    buckets = bucket_ladder(cap)
    assert (buckets[0], buckets[-1]) == (1, cap)
    assert all(low < high <= 2 * low for low, high in pairwise(buckets))
    assert buckets[bucket_index(buckets, tokens)] == min([b for b in buckets if b >= tokens] or [cap])


@given(st.integers(0, 5000), st.integers(1, 700), st.sampled_from([1, 128]))
def test_pieces_cover_the_batch_evenly_and_are_as_few_as_can_be(tokens, piece_tokens, multiple):
    pieces = even_pieces(tokens, piece_tokens, multiple)
    sizes = [piece.stop - piece.start for piece in pieces]
    assert [row for piece in pieces for row in range(tokens)[piece]] == list(range(tokens))
    assert all(0 < size <= max(piece_tokens, multiple) for size in sizes)
    assert all(piece.start % multiple == 0 for piece in pieces)
    if multiple == 1 and tokens:
        assert len(pieces) == -(-tokens // piece_tokens)
        assert max(sizes) - min(sizes) <= 1
