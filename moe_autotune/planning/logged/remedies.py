"""What to change after a start that failed, also where the arithmetic alone would say that it fits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from moe_autotune.core.errors import InputError
from moe_autotune.planning.logged.plan import MEMORY_CAUSES, LoggedPlan
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.planning.what_if import changes
from moe_autotune.planning.what_if.layouts import is_sure
from moe_autotune.planning.what_if.remedies import Remedy, find_remedies
from moe_autotune.server.change import Change, by_flag
from moe_autotune.server.start_log import Cause, Failure, Phase

_MOST_REMEDIES = 5
_SHARE_STEPS = (2, 4, 6, 10, 15)  # in percent


def remedies_for(plan: ServerPlan) -> list[Remedy]:
    """As `find_remedies`. Those that the arithmetic cannot vouch for are marked as tries."""
    if not (isinstance(plan, LoggedPlan) and plan.log.cause and (failure := plan.log.failure)) or is_sure(plan):
        return find_remedies(plan)
    if plan.is_failure_foreseen:
        found = find_remedies(plan) or _first_enough(plan, _within_limit(plan, failure))
        return found or _tries(_usual_cures(plan, failure))
    found = _first_enough(plan, _within_limit(plan, failure))
    if failure.cause in MEMORY_CAUSES:
        planned = [*_first_enough(plan, _smaller_shares(plan, failure)), *find_remedies(plan)]
    else:  # the arithmetic may still see what would stop the next start
        planned = find_remedies(make_plan(plan.job, plan.device))
        planned = [*_tries(_usual_cures(plan, failure) if not found else ()), *planned]
    found += [replace(remedy, is_sure=False) for remedy in planned]
    by_change: dict[str, Remedy] = {}
    for remedy in found or _tries(_usual_cures(plan, failure)):
        by_change.setdefault(remedy.change, remedy)
    return list(by_change.values())[:_MOST_REMEDIES]


def _first_enough(plan: LoggedPlan, candidates: Iterable[Change]) -> list[Remedy]:
    def is_enough(change: Change) -> bool:
        try:
            return is_sure(plan.replanned(plan.job.changed(change)))
        except InputError:
            return False

    return [Remedy(change.text, change.effect) for change in islice(filter(is_enough, candidates), 1)]


def _tries(candidates: Iterable[Change]) -> list[Remedy]:
    return [Remedy(change.text, change.effect, is_sure=False) for change in candidates]


def _setting(plan: LoggedPlan, setting: str, value: object, effect: str) -> Change:
    return by_flag(plan.job.engine.flags.spelling(setting), setting, value, effect)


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
    yield _setting(plan, limit.setting, limit.value, f"the bound that {plan.job.engine.title}'s error gives")


def _smaller_shares(plan: LoggedPlan, failure: Failure) -> Iterator[Change]:
    """For memory that ran out once the KV cache had taken its part, or as it did."""
    if not (failure.is_after_cache or (failure.cause is Cause.KV_CACHE and failure.asked_bytes)):
        return
    percent = round(100 * plan.job.deployment.memory_share(plan.job.model, plan.device))
    for step in (each for each in _SHARE_STEPS if each < percent):
        yield _setting(plan, "gpu_memory_utilization", (percent - step) / 100, "a smaller KV cache leaves more room")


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
