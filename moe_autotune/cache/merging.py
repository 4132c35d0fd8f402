"""What stays of a backend's earlier results. A winner gives way only to one that is at least as well founded."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from moe_autotune.cache.result import BackendResult, Winner
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.tactic import Tactic

EFFORT_ORDER = ("none", "quick", "standard", "thorough", "exhaustive")

# Latencies that differ in these cannot be set side by side, though the tactics still serve.
_WORKLOAD_SETTINGS = ("routing", "cpu_threads")
# Any setting but these and those is a backend's own condition, such as the server that its layer was built for.
_SEARCH_SETTINGS = ("effort", "bucket_efforts", "seed", "deny", "allow_varying", "cut_short", "kept_above")


class Merged(NamedTuple):
    result: BackendResult
    kept_buckets: tuple[int, ...] = ()  # where the earlier winner is the better founded, and stays
    has_loss: bool = False  # whether a better founded winner had to go all the same


def merge(backend: str, new: BackendResult, earlier: BackendResult, allows: Callable[[Tactic], bool]) -> Merged:
    """An earlier winner never stays if `allows` rules it out, or if it has now failed."""
    failed = {Tactic(backend, each.params) for each in new.rejections if each.discredits}
    tactics = {winner.tokens: Tactic(backend, winner.params) for winner in earlier.winners}
    usable = {tokens for tokens, tactic in tactics.items() if tactic not in failed and allows(tactic)}
    shared = {tokens for tokens in usable if tokens <= new.buckets[-1]}
    better = {tokens for tokens in shared if _foundation(earlier, tokens) > _foundation(new, tokens)}
    is_same_workload = all(new.settings.get(name) == earlier.settings.get(name) for name in _WORKLOAD_SETTINGS)
    higher = _higher_buckets(new, earlier, usable)
    may_no_longer_vary = "allow_varying" in earlier.settings and "allow_varying" not in new.settings
    if may_no_longer_vary or _conditions(new) != _conditions(earlier):
        kept, higher = set(), set()
    elif is_same_workload:
        kept = better
    else:  # all or none, so that the latencies are of one workload
        kept = shared if any(_winner(new, tokens).tokens in new.cut_short for tokens in better) else set()
    result = _with_earlier(new, earlier, kept | higher)
    if kept and not is_same_workload:
        workload = {name: value for name, value in earlier.settings.items() if name in _WORKLOAD_SETTINGS}
        result = replace(result, settings={**result.settings, **workload})
    if higher:
        settings = {**result.settings, "kept_above": str(new.buckets[-1])}
        result = replace(result, limited_by=earlier.limited_by, settings=settings)
    dropped = {tokens for tokens in usable - higher if tokens > new.buckets[-1]}
    return Merged(result, tuple(sorted(kept)), has_loss=bool(better - kept or dropped))


def _foundation(result: BackendResult, tokens: int) -> tuple[bool, float]:
    """Finished searches rank by their effort, and the others by what they had found."""
    winner = _winner(result, tokens)
    if winner.tokens in result.cut_short:
        return False, winner.gain if winner.params != winner.default_params else 1.0
    effort = _effort(result, winner.tokens)
    return True, EFFORT_ORDER.index(effort) if effort in EFFORT_ORDER else 0


def _effort(result: BackendResult, tokens: int) -> str:
    by_bucket = dict(zip(result.buckets, result.settings.get("bucket_efforts", "").split(), strict=False))
    return by_bucket.get(tokens, result.settings.get("effort", ""))


def _winner(result: BackendResult, tokens: int) -> Winner:
    return result.winners[bucket_index(result.buckets, tokens)]


def _conditions(result: BackendResult) -> dict[str, str]:
    common = (*_WORKLOAD_SETTINGS, *_SEARCH_SETTINGS)
    return {name: value for name, value in result.settings.items() if name not in common}


def _higher_buckets(new: BackendResult, earlier: BackendResult, usable: set[int]) -> set[int]:
    """Those above the new top bucket, with no gap."""
    higher = set()
    for tokens in earlier.buckets if new.limited_by != "failures" else ():
        if tokens > new.buckets[-1]:
            if tokens not in usable:
                break
            higher.add(tokens)
    return higher


def _with_earlier(new: BackendResult, earlier: BackendResult, kept: set[int]) -> BackendResult:
    """Each bucket keeps its own record of how it was searched."""
    if not kept:
        return new
    sources = {tokens: earlier if tokens in kept else new for tokens in sorted({*new.buckets, *kept})}
    # A cap between two earlier buckets must not take sizes from the better founded winner above it.
    for tokens in set(new.buckets) - set(earlier.buckets):
        above = _winner(earlier, tokens).tokens
        if above > tokens and above in kept and _foundation(earlier, above) > _foundation(new, tokens):
            del sources[tokens]
    efforts = [_effort(source, tokens) for tokens, source in sources.items()]
    settings = dict(new.settings)
    if len(set(efforts)) > 1:
        settings["bucket_efforts"] = " ".join(effort or "unknown" for effort in efforts)
    elif efforts[0]:
        settings["effort"] = efforts[0]
    rejections = [each for each in earlier.rejections if each.tokens in kept and each not in new.rejections]
    merged = replace(
        new,
        winners=tuple(_winner(source, tokens) for tokens, source in sources.items()),
        settings=settings,
        rejections=(*new.rejections, *rejections),
    )
    return merged.with_cut_short(tokens for tokens, source in sources.items() if tokens in source.cut_short)
