"""Made-up caches in which our Triton kernels meet an engine's own."""

import dataclasses

from tests.support import TRITON_BACKENDS, made_up_cache


def contest(problem, device, engine, cap=64, lost=(), choose=None):
    """Ours take half as long, but twice as long in the buckets that are `lost`."""
    theirs = made_up_cache(problem, device, TRITON_BACKENDS[engine], cap)
    ours = made_up_cache(problem, device, "triton", cap, choose=choose).backends["triton"]
    winners = tuple(
        dataclasses.replace(winner, latency_us=winner.latency_us * (2 if winner.tokens in lost else 0.5))
        for winner in ours.winners
    )
    backends = {**theirs.backends, "triton": dataclasses.replace(ours, winners=winners)}
    return dataclasses.replace(theirs, backends=backends)


def kernels_variable(folder, *arguments, **options):
    """The variable that switches our kernels on, with such a cache."""
    contest(*arguments, **options).save(folder / "contest.cache.json")
    return {"MOE_AUTOTUNE_KERNELS": str(folder)}
