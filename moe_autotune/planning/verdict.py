"""Whether a stock engine's own allocations fit the budget, and the largest settings at which they do."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

from moe_autotune.backends.space import Space
from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.planning.job import Job
from moe_autotune.units import MIB, round_up

# PyTorch's allocator rounds a large segment up to 2 MiB. An expandable one may waste a 20 MiB page at each end.
_SEGMENT_BYTES = 2 * MIB
_EXPANDABLE_SLACK_BYTES = 40 * MIB
_ADVICE_STEP_TOKENS = 256


class Verdict(StrEnum):
    """From best to worst."""

    FITS = "fits"
    AT_RISK = "at_risk"  # the workspace fits once but not twice, without expandable segments
    DOES_NOT_FIT = "does_not_fit"


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """What a stock engine allocates when it runs one backend. A safe value of 0 means that there is none."""

    profile_run_workspace_bytes: int
    serving_workspace_bytes: int
    tuner_cap: int  # 0 with the engine's tuner off
    tuner_bytes: int  # stays allocated
    tuner_peak_bytes: int
    verdict: Verdict
    safe_max_num_batched_tokens: int
    safe_tune_max_num_tokens: int


def plan_engine(job: Job, space: Space, budget_bytes: int) -> EnginePlan:
    tokens = job.tokens(space.device)
    cap = _tuner_cap(job, tokens.profile_run)
    return EnginePlan(
        profile_run_workspace_bytes=space.engine_workspace_bytes(tokens.profile_run),
        serving_workspace_bytes=space.engine_workspace_bytes(tokens.serving),
        tuner_cap=cap,
        tuner_bytes=space.engine_tuner_bytes(cap) if cap else 0,
        tuner_peak_bytes=space.engine_tuner_peak_bytes(cap) if cap else 0,
        verdict=judge(job, space, budget_bytes),
        safe_max_num_batched_tokens=safe_batch_limit(job, space, budget_bytes),
        safe_tune_max_num_tokens=_safe_cap(job, space, budget_bytes),
    )


def judge(job: Job, space: Space, budget_bytes: int) -> Verdict:
    """The verdict on the engine's largest call, beside the buffer that its tuner keeps."""
    tokens = job.deployment.tokens(job.model, job.gpu or space.device).profile_run
    if tokens > MAX_TOKENS:
        return Verdict.DOES_NOT_FIT
    room = budget_bytes
    if cap := _tuner_cap(job, tokens):
        if space.engine_tuner_peak_bytes(cap) > budget_bytes:
            return Verdict.DOES_NOT_FIT
        room -= space.engine_tuner_bytes(cap)
    workspace = space.engine_workspace_bytes(tokens)
    segment = round_up(workspace, _SEGMENT_BYTES)
    if 2 * segment <= room:
        return Verdict.FITS
    if job.deployment.expandable_segments and workspace + _EXPANDABLE_SLACK_BYTES <= room:
        return Verdict.FITS
    if job.deployment.expandable_segments or segment > room:
        return Verdict.DOES_NOT_FIT
    # A small tensor carved from the freed workspace pins its segment, so the next call needs a second one.
    return Verdict.AT_RISK


def safe_batch_limit(job: Job, space: Space, budget_bytes: int) -> int:
    """The largest round batch limit that gives `fits`, with all else unchanged."""

    def fits(limit: int) -> bool:
        return judge(replace(job, deployment=job.deployment.limited_to(limit)[0]), space, budget_bytes) is Verdict.FITS

    def reach(limit: int) -> int:
        return job.deployment.limited_to(limit)[0].tokens(job.model, job.gpu or space.device).profile_run

    # Past max_num_seqs x max_model_len, a higher limit changes nothing.
    useful = bisect_left(range(MAX_TOKENS), reach(MAX_TOKENS), 1, key=reach)
    current = job.tokens(space.device).batch_limit
    return max(_largest(fits, useful), current if fits(current) else 0)


def _safe_cap(job: Job, space: Space, budget_bytes: int) -> int:
    def leaves_room(cap: int) -> bool:
        return judge(replace(job, tune_max_num_tokens=cap), space, budget_bytes) is not Verdict.DOES_NOT_FIT

    return _largest(leaves_room, job.tokens(space.device).profile_run)


def _tuner_cap(job: Job, profile_run_tokens: int) -> int:
    if not job.deployment.enable_flashinfer_autotune:
        return 0
    # `auto` is ours alone, so the engine then keeps FlashInfer's default.
    return min(job.tune_max_num_tokens or DEFAULT_TUNE_MAX_NUM_TOKENS, profile_run_tokens)


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """`most`, or else the largest round number below it that holds, or else 0."""
    if holds(most):
        return most
    for step in (_ADVICE_STEP_TOKENS, 1):
        values = range(step, most, step)
        # Bisection returns a value that it saw hold, even where tiny buffers make sizes dip as tokens grow.
        if count := bisect_left(values, True, key=lambda value: not holds(value)):
            return values[count - 1]
        most = min(most, step)
    return 0
