"""What to change when a plan does not fit. Each change is planned in its turn before it is offered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.errors import LayoutError
from moe_autotune.planning.deployment import PLUGIN_BACKEND
from moe_autotune.planning.job import Job
from moe_autotune.planning.plan import Plan
from moe_autotune.planning.verdict import EXPANDABLE_SLACK_BYTES, Verdict
from moe_autotune.units import format_bytes

_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class Remedy:
    """One change that is enough on its own."""

    change: str  # variables and flags, as the engine and `plan` both take them
    effect: str


def find_remedies(plan: Plan) -> list[Remedy]:
    """The ways to `fits`, the least disruptive first."""
    if plan.verdict in (Verdict.FITS, None):
        return []
    kinds = (_same_batches, _other_backend, _smaller_batches, _plugin) if plan.tunable else ()
    remedies = [remedy for kind in kinds for remedy in islice(kind(plan), 1)]
    return remedies or list(islice(_more_gpus(plan), 1))


def _deployed(job: Job, **changes: Any) -> Job:
    return replace(job, deployment=replace(job.deployment, **changes))


def _fits(plan: Plan, job: Job) -> bool:
    return plan.replanned(job).verdict is Verdict.FITS


def _same_batches(plan: Plan) -> Iterator[Remedy]:
    """Expandable segments, a smaller tuner buffer, or both."""
    expandable = plan.replanned(_deployed(plan.job, expandable_segments=True))
    effect = "the allocator needs room for one workspace, not two"
    if expandable.verdict is Verdict.FITS:
        yield Remedy(_EXPANDABLE, effect)
    both = f", and the allocator needs room for one workspace and {format_bytes(EXPANDABLE_SLACK_BYTES)}, not for two"
    for start, variable in ((plan, ""), (expandable, f"{_EXPANDABLE} ")):
        for job, flag, tuner_effect in _smaller_tuners(start):
            if _fits(plan, job):
                yield Remedy(variable + flag, tuner_effect + (both if variable else ""))


def _smaller_tuners(plan: Plan) -> Iterator[tuple[Job, str, str]]:
    job = plan.job
    # Stock engines have no flag for the cap. Whoever raised it can lower it; others can only turn the tuner off.
    for engine in plan.deciding.values():
        if engine.has_raised_cap:
            for cap in filter(None, (engine.safe_tune_max_num_tokens, DEFAULT_TUNE_MAX_NUM_TOKENS)):
                kept = format_bytes(engine.space.engine_tuner_bytes(cap))
                effect = f"lower the engine's cap where it was raised; its tuner then keeps {kept}"
                yield replace(job, tune_max_num_tokens=cap), f"--tune-max-num-tokens {cap}", effect
    effect = "the engine keeps no tuner buffer, at the price of untuned FlashInfer kernels"
    yield _deployed(job, enable_flashinfer_autotune=False), job.deployment.no_autotune_flag, effect


def _other_backend(plan: Plan) -> Iterator[Remedy]:
    for name, choice in plan.choices.items():
        if (engine := plan.backends[name].engine) and _fits(plan, _deployed(plan.job, moe_backend=choice)):
            effect = f"its workspace is {format_bytes(engine.profile_run_workspace_bytes)}"
            yield Remedy(f"{plan.job.deployment.backend_flag} {choice}", effect)


def _smaller_batches(plan: Plan) -> Iterator[Remedy]:
    if limit := min((engine.safe_max_num_batched_tokens for engine in plan.deciding.values()), default=0):
        deployment, flags = plan.job.deployment.limited_to(limit)
        changed = plan.replanned(replace(plan.job, deployment=deployment))
        if changed.verdict is Verdict.FITS:
            workspace = max(engine.profile_run_workspace_bytes for engine in changed.deciding.values())
            effect = f"{changed.tokens.profile_run:,} tokens need {format_bytes(workspace)}"
            yield Remedy(flags, f"{effect}; long prompts take more steps")


def _plugin(plan: Plan) -> Iterator[Remedy]:
    if plan.job.deployment.engine != "vllm" or PLUGIN_BACKEND not in plan.choices or plan.tokens.per_expert:
        return
    if _fits(plan, _deployed(plan.job, uses_plugin=True, moe_backend=PLUGIN_BACKEND)):
        flag = "" if plan.job.deployment.backend == PLUGIN_BACKEND else f" --moe-backend {PLUGIN_BACKEND}"
        workspace = format_bytes(plan.backends[PLUGIN_BACKEND].largest.runtime_workspace_bytes)
        effect = f"after `moe-autotune tune -o DIR`, our vLLM plugin runs the same batches in pieces, in {workspace}"
        yield Remedy(f"MOE_AUTOTUNE_CACHE=DIR{flag}", effect)


def _more_gpus(plan: Plan) -> Iterator[Remedy]:
    for deployment, flags in plan.job.deployment.widened() if plan.budget.source != "memory_budget" else ():
        try:
            wider = plan.replanned(replace(plan.job, deployment=deployment))
        except LayoutError:
            continue
        # A shard that the engine's kernels no longer take is no remedy, though nothing is left that does not fit.
        if wider.verdict in (Verdict.FITS, None) and len(wider.deciding) >= len(plan.deciding):
            weights, left = format_bytes(wider.budget.weight_bytes), format_bytes(wider.budget.bytes)
            yield Remedy(flags, f"each GPU holds {weights} of these weights, which leaves {left}")
