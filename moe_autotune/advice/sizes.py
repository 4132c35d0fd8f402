"""The batch sizes at which kernels are compared, and which of them decide."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from moe_autotune.advice.record import Phase, Size
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.errors import InputError
from moe_autotune.core.values import key_name, parse_count, shown

MOST_SIZES = 12
_DECODE_TOKENS = (1, 16, 128)  # those that tables show, on each DP rank
_MOST_DECODE_TOKENS = 256
_SHORT_PREFILL_TOKENS = 1024


@dataclass(frozen=True)
class Wanted:
    """What `--sizes` says. With nothing in it, every size matters."""

    tokens: frozenset[int] = frozenset()
    phases: frozenset[Phase] = frozenset()


def read_sizes(value: object) -> Wanted:
    """From counts of tokens and the words `decode` and `prefill`, in a list or with commas between them."""
    if value is None:
        return Wanted()
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in re.split(r"[,\s]+", str(item)) if word]
    if not 1 <= len(words) <= MOST_SIZES:
        raise InputError(f"--sizes takes 1 to {MOST_SIZES} sizes, such as decode, prefill or 8,64,4096.")
    phases = {Phase(key_name(word)) for word in words if key_name(word) in list(Phase)}
    counts = [word for word in words if key_name(word) not in list(Phase)]
    for word in counts:
        if not word[0].isdigit() or re.fullmatch(r"0\d+", word):  # the second is what is left of 1,024
            raise InputError(f"--sizes has {shown(word)}. Give decode, prefill, or counts of tokens such as 8,64,1024.")
    return Wanted(frozenset(parse_count(word, "A size in --sizes") for word in counts), frozenset(phases))


def choose_sizes(wanted: Wanted, buckets: Sequence[int], dp_size: int) -> tuple[Size, ...]:
    """Every bucket. A size that was asked for stands for the bucket that serves it."""

    def bucket_of(tokens: int) -> int:
        return buckets[bucket_index(buckets, tokens)]

    top_tokens = buckets[-1]
    if (largest := max(wanted.tokens, default=0)) > top_tokens:
        raise InputError(
            f"--sizes has {largest:,}, but this job's buckets end at {top_tokens:,} tokens. Give a smaller size, or "
            "raise whichever ends them: --tune-max-num-tokens, the memory budget or the server's batch limit."
        )
    usual = {bucket_of(tokens * dp_size) for tokens in (*_DECODE_TOKENS, _SHORT_PREFILL_TOKENS)} | {top_tokens}
    named = set(map(bucket_of, wanted.tokens))
    sizes = []
    for tokens in buckets:
        phase = Phase.DECODE if tokens <= _MOST_DECODE_TOKENS * dp_size else Phase.PREFILL
        matters = wanted == Wanted() or tokens in named or phase in wanted.phases
        sizes.append(Size(tokens, phase, matters, is_shown=tokens in usual | named))
    for phase in wanted.phases - {size.phase for size in sizes}:
        raise InputError(
            f"--sizes has {phase}, but this job's buckets end at {top_tokens:,} tokens, which is a size for decode. "
            "Raise --tune-max-num-tokens."
        )
    return tuple(sizes)
