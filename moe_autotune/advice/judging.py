"""What the timings say: how much faster a kernel is, and whether any server would be the worse for it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from moe_autotune.advice.record import Phase, Row, Size, Status
from moe_autotune.core.faster import TIE, WORTHWHILE, Gain, mean_gain
from moe_autotune.core.units import format_tokens

_LEAST_BUSY_TOKENS = 32  # a busy server decodes this many or more in most steps
_MOE_SHARE = 0.4  # of a step. It is an assumption: the rest of the step is not timed.


class Judgement(NamedTuple):
    status: Status
    reason: str = ""


def overall(gains: Mapping[int, Gain], sizes: Sequence[Size]) -> Gain:
    """The geometric mean over the sizes, with decode and prefill counting alike."""
    return mean_gain([_over(gains, each) for each in _phases(sizes)])


def judge(gains: Mapping[int, Gain], sizes: Sequence[Size]) -> Judgement:
    """Over those sizes. A gain at some does not excuse a loss at others, which some server would feel."""
    loss = next(_losses(gains, sizes), None)
    if loss is None:
        return Judgement(Status.FASTER if overall(gains, sizes).is_faster(WORTHWHILE) else Status.SAME)
    gain, where = loss
    if any(_over(gains, each).is_faster(WORTHWHILE) for each in _phases(sizes)):
        return Judgement(Status.MIXED, f"it takes {1 / gain.ratio - 1:.0%} longer than the baseline {where}")
    return Judgement(Status.SLOWER if gain.is_slower() else Status.SAME)


def cache_objection(row: Row) -> str | None:
    """Why a faster row is not worth the KV cache that it takes."""
    if not row.gain or _net_gain(row) > 1:
        return None
    saved_share = _MOE_SHARE * (1 - 1 / row.gain)
    return f"it would cost {row.kv_cache_loss:.1%} of the KV cache, to save about {saved_share:.1%} of a step"


def best(rows: Sequence[Row]) -> Row | None:
    """Of the faster ones, less what each costs in KV cache. A tie goes to the larger cache, then to fewer settings."""
    faster = [row for row in rows if row.status is Status.FASTER]
    most_gain = max(map(_net_gain, faster), default=0)
    tied = [row for row in faster if _net_gain(row) * TIE >= most_gain]

    def merit(row: Row) -> tuple[int, int, float]:
        return row.kv_cache_change_bytes or 0, -len(row.environment), row.gain or 0

    return max(tied, key=merit, default=None)


def _net_gain(row: Row) -> float:
    """The layer's gain, where losing 1% of the KV cache counts as much as adding 1% to every step."""
    return 1 / (1 / (row.gain or 1) + row.kv_cache_loss / _MOE_SHARE)


def _losses(gains: Mapping[int, Gain], sizes: Sequence[Size]) -> Iterator[tuple[Gain, str]]:
    busy = [size for size in sizes if size.phase is Phase.DECODE and size.tokens >= _LEAST_BUSY_TOKENS]
    for stretch in filter(None, [busy, *_phases(sizes)]):
        if (gain := _over(gains, stretch)).is_slower():
            yield gain, _span(stretch)
    for size in sorted(sizes, key=lambda size: gains[size.tokens].ratio):
        gain = gains[size.tokens]
        # Each of the few busy buckets also stands for the sizes and routings near it, which are not timed.
        if gain.is_vetoed or (size in busy and gain.is_slower(WORTHWHILE)):
            yield gain, _span([size])


def _span(sizes: Sequence[Size]) -> str:
    last = format_tokens(sizes[-1].tokens)
    return f"from {sizes[0].tokens:,} to {last}" if len(sizes) > 1 else f"at {last}"


def _phases(sizes: Sequence[Size]) -> list[list[Size]]:
    phases = ([size for size in sizes if size.phase is phase] for phase in Phase)
    return [each for each in phases if each]


def _over(gains: Mapping[int, Gain], sizes: Sequence[Size]) -> Gain:
    return mean_gain([gains[size.tokens] for size in sizes])
