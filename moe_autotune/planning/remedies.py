"""What to change when a stock engine does not fit. Each changed setting is judged again before it is offered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from moe_autotune.backends.space import Space
from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.planning.buckets import BucketPlan
from moe_autotune.planning.job import Job
from moe_autotune.planning.verdict import EnginePlan, Verdict, judge, safe_batch_limit
from moe_autotune.units import format_bytes

_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class Remedy:
    """One change that is enough on its own."""

    change: str  # variables and flags, as they are typed
    effect: str


def find_remedies(job: Job, space: Space, engine: EnginePlan, ours: BucketPlan, budget_bytes: int) -> list[Remedy]:
    """The ways to `fits`, the least disruptive first."""
    if engine.verdict is Verdict.FITS:
        return []
    remedies = [*_same_batches(job, space, engine, budget_bytes), *_smaller_batches(job, space, budget_bytes)]
    if space.name == "flashinfer_cutlass" and job.deployment.engine == "vllm" and ours.buckets:
        effect = (
            f"after `moe-autotune tune ... --backend {space.name} -o DIR`, the plugin runs large calls in pieces, "
            f"in one workspace of {format_bytes(ours.runtime_workspace_bytes)}; batches stay as they are"
        )
        remedies.append(Remedy(f"MOE_AUTOTUNE_CACHE=DIR --moe-backend {space.name}", effect))
    return remedies


def _same_batches(job: Job, space: Space, engine: EnginePlan, budget_bytes: int) -> Iterator[Remedy]:
    """The first that is enough of: expandable segments, a smaller tuner buffer, and both."""
    expandable = replace(job, deployment=replace(job.deployment, expandable_segments=True))
    effect = "the allocator then needs room for one workspace, not two"
    if judge(expandable, space, budget_bytes) is Verdict.FITS:
        yield Remedy(_EXPANDABLE, f"{effect} (tell `plan` with --expandable-segments)")
        return
    for start, variable in ((job, ""), (expandable, f"{_EXPANDABLE} ")):
        for changed, flag, tuner_effect in _smaller_tuners(start, engine):
            if judge(changed, space, budget_bytes) is Verdict.FITS:
                yield Remedy(variable + flag, tuner_effect + (f", and {effect}" if variable else ""))
                return


def _smaller_tuners(job: Job, engine: EnginePlan) -> Iterator[tuple[Job, str, str]]:
    # Engines have no flag for the cap, so the advice is to undo a raised one, or else to turn their tuner off.
    for cap in (engine.safe_tune_max_num_tokens, DEFAULT_TUNE_MAX_NUM_TOKENS):
        if DEFAULT_TUNE_MAX_NUM_TOKENS <= cap < engine.tuner_cap:
            effect = "the engine's tuner keeps a smaller buffer"
            yield replace(job, tune_max_num_tokens=cap), f"--tune-max-num-tokens {cap}", effect
    untuned = replace(job, deployment=replace(job.deployment, enable_flashinfer_autotune=False))
    yield untuned, job.deployment.no_autotune_flag, "the engine keeps no tuner buffer, but tunes no FlashInfer kernel"


def _smaller_batches(job: Job, space: Space, budget_bytes: int) -> Iterator[Remedy]:
    if limit := safe_batch_limit(job, space, budget_bytes):
        deployment, flags = job.deployment.limited_to(limit)
        tokens = replace(job, deployment=deployment).tokens(space.device).profile_run
        workspace = format_bytes(space.engine_workspace_bytes(tokens))
        yield Remedy(flags, f"{tokens:,} tokens reach the kernel and need {workspace}; long prompts take more steps")
