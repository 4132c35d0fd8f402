"""What a reader must know before trusting a plan: hazards, assumptions, and figures that are only estimates."""

from collections.abc import Iterator, Mapping

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.planning.plan import Plan
from moe_autotune.units import format_bytes


def find_notes(plan: Plan, versions: Mapping[str, str]) -> list[str]:
    """Sentences, the gravest first. `versions` are the installed libraries'."""
    job = plan.job
    notes = [*_overflow(plan), *job.model.notes, *job.deployment.notes(job.model), *_backend_choice(plan)]
    notes += [*_changed_cap(plan), *_static_share(plan)]
    for name, backend in plan.relevant.items():
        if not backend.unsupported:
            notes += [f"{name}: {caveat}" for caveat in backend.space.caveats(versions)]
    return notes


def _overflow(plan: Plan) -> Iterator[str]:
    if plan.tokens.profile_run < plan.overflow_tokens:
        return
    tops = [top for one in plan.relevant.values() if not one.unsupported for top in one.largest.buckets[-1:]]
    reached = "in serving" if plan.tokens.serving >= plan.overflow_tokens else "in the profile run only"
    buckets = " and in the top buckets" if max(tops, default=0) >= plan.overflow_tokens else ""
    yield (
        f"From {plan.overflow_tokens:,} tokens, an index into a GEMM's input or output passes 2^31, which breaks "
        f"kernels with 32-bit offsets. That happens {reached}{buckets}."
    )


def _backend_choice(plan: Plan) -> Iterator[str]:
    deployment = plan.job.deployment
    if not plan.deciding or not plan.tunable or deployment.backend in plan.deciding:
        return
    if deployment.moe_backend == "auto":
        yield (
            f"{deployment.title} picks its own kernels, perhaps none of these. "
            f"{deployment.backend_flag} flashinfer_cutlass or triton settles it."
        )
    else:
        yield (
            f"{deployment.backend_flag} {deployment.moe_backend[:60]} is not planned here, "
            f"so the verdict is for {' and '.join(plan.deciding)} instead."
        )


def _static_share(plan: Plan) -> Iterator[str]:
    deployment = plan.job.deployment
    if deployment.fills_memory_first and plan.budget.weight_bytes and plan.budget.bytes:
        yield (
            f"{deployment.title} gives most of this budget to its KV cache before the first batch. "
            "With --mem-fraction-static, the budget is what that leaves."
        )


def _changed_cap(plan: Plan) -> Iterator[str]:
    stock_cap = min(DEFAULT_TUNE_MAX_NUM_TOKENS, plan.tokens.profile_run)
    for engine in plan.deciding.values():
        if engine.tuner_bytes and engine.tuner_cap > stock_cap and plan.budget.source != "memory_budget":
            yield (
                f"The engine tunes after its KV cache has taken most of this budget, and at this cap its tuner keeps "
                f"{format_bytes(engine.tuner_bytes)}. Give what is free by then as --memory-budget."
            )
        elif engine.tuner_bytes and engine.tuner_cap < stock_cap:
            yield (
                f"The engine's tuner is taken to stop at the cap too. Unpatched, it goes to {stock_cap:,} tokens "
                f"and keeps {format_bytes(engine.space.engine_tuner_bytes(stock_cap))}."
            )
