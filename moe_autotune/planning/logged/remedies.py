"""What to change after a start that failed, also where the arithmetic alone would say that it fits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from moe_autotune.planning.logged.plan import MEMORY_CAUSES, LoggedPlan
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.planning.what_if import changes
from moe_autotune.planning.what_if.remedies import (
    MOST_REMEDIES,
    Remedy,
    find_possible_layouts,
    find_remedies,
    mildest_cure,
)
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.start_log import Cause, Failure, Phase

_SHARE_STEPS = (2, 4, 6, 10, 15)  # in percent


def remedies_for(plan: ServerPlan) -> list[Remedy]:
    """As `find_remedies`. Those that the arithmetic cannot vouch for are marked as tries."""
    if not plan.problems:
        return find_possible_layouts(plan)
    if not (isinstance(plan, LoggedPlan) and plan.log.cause and (failure := plan.log.failure)) or plan.is_sure:
        return find_remedies(plan)
    sure = _remedies(mildest_cure(plan, _within_limit(plan, failure)), is_sure=True)
    usual = _remedies(_usual_cures(plan, failure), is_sure=False)
    if plan.is_failure_foreseen:
        return find_remedies(plan) or sure or usual
    if failure.cause in MEMORY_CAUSES:
        tries = _remedies(mildest_cure(plan, _smaller_shares(plan, failure)), is_sure=False)
        planned = find_remedies(plan)
    else:  # the arithmetic may still see what would stop the next start
        tries = [] if sure else usual
        planned = find_remedies(make_plan(plan.job, plan.device))
    tries += [replace(remedy, is_sure=False) for remedy in planned]
    by_change: dict[str, Remedy] = {}
    for remedy in [*sure, *tries] or usual:
        by_change.setdefault(remedy.change, remedy)
    return list(by_change.values())[:MOST_REMEDIES]


def _remedies(cures: Iterable[Change], *, is_sure: bool) -> list[Remedy]:
    return [Remedy(change.text, change.effect, is_sure=is_sure) for change in cures]


def _within_limit(plan: LoggedPlan, failure: Failure) -> Iterator[Change]:
    """The engine's own figure leaves nothing to spare, so round numbers within it come first."""
    if (limit := failure.limit) is None:
        return
    if limit.setting == "max_model_len":
        yield from changes.shorter_contexts(plan)
    elif limit.setting == "max_num_seqs":
        yield from (each for each in changes.fewer_seqs(plan) if each.settings[limit.setting] <= limit.value)
    elif not limit.is_most:
        yield from changes.other_static_shares(plan)
    yield changes.setting(plan, limit.setting, limit.value, f"the bound that {plan.job.engine.title}'s error gives")


def _smaller_shares(plan: LoggedPlan, failure: Failure) -> Iterator[Change]:
    """For memory that ran out once the KV cache had taken its part, or as it did."""
    if not (failure.is_after_cache or (failure.cause is Cause.KV_CACHE and failure.asked_bytes)):
        return
    percent = round(100 * plan.memory_share)
    effect = "a smaller KV cache leaves more room"
    for step in _SHARE_STEPS:
        if step < percent:
            yield changes.setting(plan, "gpu_memory_utilization", (percent - step) / 100, effect)


def _usual_cures(plan: LoggedPlan, failure: Failure) -> list[Change]:
    """What keeps the next start away from the place where this one stopped."""
    engine, deployment = plan.job.engine, plan.job.deployment
    if failure.change:
        return [failure.change]
    cures = []
    if failure.phase is Phase.AUTOTUNE:
        effect = "it skips the tuner, at the price of untuned FlashInfer kernels"
        cures.append(by_flag(engine.no_autotune_flag, "enable_flashinfer_autotune", False, effect))
    if failure.phase is Phase.GRAPHS:
        cures.append(replace(engine.log.no_graphs(deployment), effect="it captures no graphs, and decodes more slowly"))
    if failure.is_in_experts and failure.cause not in MEMORY_CAUSES:
        others = [each.name for each in plan.kernels.accepted.values() if each.name != plan.log.kernel]
        others = [name for name in others if name != deployment.moe_backend]
        cures += [engine.naming(name, "another kernel, which may be slower") for name in others[:2]]
    if failure.cause is Cause.WORKSPACE:
        cures += islice(changes.smaller_batches(plan), 1, 2)
    if failure.cause is Cause.KV_CACHE:
        cures += islice(changes.shorter_contexts(plan), 1, 2)
    return cures or [replace(engine.log.more_detail, effect="no cure, but the next log says more of the cause")]
