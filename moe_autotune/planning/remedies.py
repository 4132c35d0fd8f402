"""What to change when a plan does not fit. Each change is planned in its turn before it is offered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.errors import LayoutError
from moe_autotune.planning.deployment import PLUGIN_BACKEND
from moe_autotune.planning.job import Job
from moe_autotune.planning.plan import Plan
from moe_autotune.planning.verdict import Verdict
from moe_autotune.units import MIB, format_bytes

# The largest that is enough is offered: from the limit up, a segment is reused only for a tensor of nearly its size.
_SPLIT_SIZES_MIB = (512, 128, 32)


@dataclass(frozen=True)
class Remedy:
    """One change that is enough on its own."""

    change: str  # variables and flags, as the engine and `plan` both take them
    effect: str


def find_remedies(plan: Plan) -> list[Remedy]:
    """The ways to `fits`, the least disruptive first."""
    if plan.verdict in (Verdict.FITS, None):
        return []
    kinds = (_other_backend, _smaller_batches, _plugin)
    remedies: list[Remedy] = []
    if plan.tunable:
        remedies = _same_batches(plan) + [remedy for kind in kinds for remedy in islice(kind(plan), 1)]
    return remedies or list(islice(_more_gpus(plan), 1))


def _deployed(job: Job, **changes: Any) -> Job:
    return replace(job, deployment=replace(job.deployment, **changes))


def _fits(plan: Plan, job: Job) -> bool:
    return plan.replanned(job).verdict is Verdict.FITS


def _same_batches(plan: Plan) -> list[Remedy]:
    """Each kind of allocator option that is enough; or else a smaller tuner buffer, if need be with one of them."""
    kinds = [list(kind(plan)) for kind in (_expandable_segments, _split_limits, _cumem_allocator)]
    remedies: list[Remedy] = []
    for changes in kinds:
        enough = (remedy for changed, remedy in changes if changed.verdict is Verdict.FITS)
        remedies += islice(enough, 1)
    return remedies or list(islice(_with_smaller_tuner(plan, list(chain(*kinds))), 1))


def _expandable_segments(plan: Plan) -> Iterator[tuple[Plan, Remedy]]:
    deployment = plan.job.deployment
    if deployment.expandable_segments or deployment.bars_expandable_segments:
        return
    changed = plan.replanned(_deployed(plan.job, expandable_segments=True))
    effect = f"no freed segment stays pinned, so {_enough(changed)} is enough"
    if caveat := plan.job.engine.expandable_segments_caveat:
        effect += f" ({caveat})"
    yield changed, Remedy(deployment.allocator_options.assignment(expandable_segments=True), effect)


def _split_limits(plan: Plan) -> Iterator[tuple[Plan, Remedy]]:
    deployment = plan.job.deployment
    # It can take the place of expandable segments that are refused, if they came from the variable that it replaces.
    if deployment.expandable_segments and not (plan.refusal and deployment.allocator_options.variable):
        return
    for size_mib in _SPLIT_SIZES_MIB:
        options = deployment.allocator_options.with_max_split(size_mib)
        changed = plan.replanned(_deployed(plan.job, allocator_options=options, expandable_segments=False))
        effect = f"only segments under {size_mib} MiB stay pinned, so {_enough(changed)} is enough"
        yield changed, Remedy(options.assignment(expandable_segments=False), effect)


def _cumem_allocator(plan: Plan) -> Iterator[tuple[Plan, Remedy]]:
    if plan.refusal:
        changed = plan.replanned(_deployed(plan.job, enable_cumem_allocator=True))
        yield changed, Remedy("--enable-cumem-allocator", "the KV cache stays out of the expandable segments")


def _enough(plan: Plan) -> str:
    return format_bytes(max((engine.profile_run_enough_bytes for engine in plan.deciding.values()), default=0))


def _with_smaller_tuner(plan: Plan, allocators: list[tuple[Plan, Remedy]]) -> Iterator[Remedy]:
    for job, flag, effect in _smaller_tuners(plan):
        if _fits(plan, job):
            yield Remedy(flag, effect)
    for changed, allocator in allocators:
        for job, flag, effect in _smaller_tuners(changed):
            if _fits(plan, job):
                yield Remedy(f"{allocator.change} {flag}", f"{effect}; and {allocator.effect}")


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
    yield _deployed(job, enable_flashinfer_autotune=False), job.engine.no_autotune_flag, effect


def _other_backend(plan: Plan) -> Iterator[Remedy]:
    for name, choice in plan.choices.items():
        if (engine := plan.backends[name].engine) and _fits(plan, _deployed(plan.job, moe_backend=choice)):
            effect = f"its workspace is {format_bytes(engine.profile_run_workspace_bytes)}"
            yield Remedy(f"{plan.job.engine.backend_flag} {choice}", effect)


def _smaller_batches(plan: Plan) -> Iterator[Remedy]:
    if limit := min((engine.safe_max_num_batched_tokens for engine in plan.deciding.values()), default=0):
        deployment, flags = plan.job.deployment.limited_to(limit)
        changed = plan.replanned(replace(plan.job, deployment=deployment))
        if changed.verdict is Verdict.FITS:
            effect = f"for {changed.tokens.profile_run:,} tokens, {_enough(changed)} is enough"
            yield Remedy(flags, f"{effect}; long prompts take more steps")


def _plugin(plan: Plan) -> Iterator[Remedy]:
    if not plan.job.engine.has_plugin or PLUGIN_BACKEND not in plan.choices or plan.tokens.per_expert:
        return
    served = plan.replanned(_deployed(plan.job, uses_plugin=True, moe_backend=PLUGIN_BACKEND))
    flag = "" if plan.job.deployment.backend == PLUGIN_BACKEND else f" --moe-backend {PLUGIN_BACKEND}"
    # Pieces shrink the workspace but not the input and output, whose segments may need an allocator option too.
    starts = [(served, "")]
    for changed, allocator in chain(_expandable_segments(served), _split_limits(served)):
        starts.append((changed, f"{allocator.change} "))
    for start, variable in starts:
        if start.verdict is Verdict.FITS:
            engine = start.deciding[PLUGIN_BACKEND]
            tune = "moe-autotune tune -o DIR"
            if engine.piece_budget_bytes:
                tune += f" --memory-budget {engine.piece_budget_bytes // MIB}MiB"
            workspace = format_bytes(engine.profile_run_workspace_bytes)
            effect = f"after `{tune}`, our vLLM plugin runs the same batches in pieces, in {workspace}"
            yield Remedy(f"{variable}MOE_AUTOTUNE_CACHE=DIR{flag}", effect)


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
