"""Where our Triton kernels beat an engine's own. The plugins serve them there, and nowhere else."""

from itertools import pairwise

from moe_autotune.cache.result import Winner
from moe_autotune.cache.tactic_cache import TacticCache
from moe_autotune.core.faster import WORTHWHILE, Gain, paired_gain
from moe_autotune.core.tactic import Tactic

OUR_BACKEND = "triton"

_LAUNCH_US = 2.0  # inside SGLang our kernels may need one launch that was not timed, to scale the output


def won_tactics(cache: TacticCache, rival: str) -> dict[int, Tactic]:
    """By bucket. Empty unless the cache has results for both, timed on the same routing."""
    if OUR_BACKEND not in cache.backends or rival not in cache.backends:
        return {}
    ours, theirs = cache.backends[OUR_BACKEND], cache.backends[rival]
    if ours.settings.get("routing") != theirs.settings.get("routing"):
        return {}
    has_same_routings = ours.settings.get("seed") == theirs.settings.get("seed")
    their_winners = {winner.tokens: winner for winner in theirs.winners}
    won = {}
    for winner, tactic in zip(ours.winners, cache.tactics(OUR_BACKEND), strict=True):
        was_timed = tactic.params == winner.params  # or else the default stands in for it
        their_winner = their_winners.get(winner.tokens)
        if was_timed and their_winner and _gain(winner, their_winner, has_same_routings).is_faster(WORTHWHILE):
            won[winner.tokens] = tactic
    return won


def describe_wins(cache: TacticCache, rival: str) -> str:
    """The batch sizes, as in "1 to 64 and 257 to 512 tokens"."""
    won = won_tactics(cache, rival)
    buckets = cache.backends[OUR_BACKEND].buckets
    starts = [below + 1 for below, last in pairwise((0, *buckets)) if last in won and below not in won]
    ends = [last for last, above in pairwise((*buckets, 0)) if last in won and above not in won]
    ranges = [f"{low:,}" if low == high else f"{low:,} to {high:,}" for low, high in zip(starts, ends, strict=True)]
    return " and ".join(ranges or ["no"]) + " tokens"


def _gain(ours: Winner, theirs: Winner, has_same_routings: bool) -> Gain:
    """Routing by routing, where both were in finals. Otherwise all of their spread counts as noise."""
    pairs = list(zip(theirs.routing_us, ours.routing_us, strict=False))
    if has_same_routings and pairs and min(map(min, pairs)) > 0:
        return paired_gain([their_us for their_us, _ in pairs], [our_us + _LAUNCH_US for _, our_us in pairs])
    doubt = (ours.spread_us + theirs.spread_us) / theirs.latency_us
    return Gain(theirs.latency_us, ours.latency_us + _LAUNCH_US, doubt)
