"""The token buckets, and the one mapping from a batch size to its bucket that tuner and runtime share."""

from bisect import bisect_left
from collections.abc import Sequence

from moe_autotune.core.units import ceil_div

DEFAULT_TUNE_MAX_NUM_TOKENS = 8192
MAX_TOKENS = 2**30

# FlashInfer's ladder, so that exported entries land on the keys that it looks up.
_LADDER = (
    *(2**power for power in range(9)),
    *range(512, 2049, 256),
    *range(2560, 4097, 512),
    *(2**power for power in range(13, 31)),
)


def bucket_ladder(cap: int) -> tuple[int, ...]:
    """The buckets up to `cap`, which is always the last."""
    return (*_LADDER[: bisect_left(_LADDER, cap)], cap)


def bucket_index(buckets: Sequence[int], num_tokens: int) -> int:
    """The position of the next bucket up, or of the top bucket for a larger batch."""
    return bisect_left(buckets, num_tokens, 0, len(buckets) - 1)


def even_pieces(num_tokens: int, piece_tokens: int, multiple: int = 1) -> list[slice]:
    """The fewest near-equal slices of at most `piece_tokens`, each starting at a multiple of `multiple`.

    A `piece_tokens` below `multiple` counts as `multiple`, unless the batch fits in one piece.
    """
    if num_tokens <= piece_tokens:
        return [slice(0, num_tokens)] if num_tokens else []
    units = ceil_div(num_tokens, multiple)
    count = ceil_div(units, max(piece_tokens // multiple, 1))
    edges = [min(units * index // count * multiple, num_tokens) for index in range(count + 1)]
    return [slice(edges[index], edges[index + 1]) for index in range(count)]
