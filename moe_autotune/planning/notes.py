"""What a reader must know before trusting a plan: hazards, assumptions, and figures that are only estimates."""

from collections.abc import Iterator, Mapping

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.formats.fp8_block import FP8_BLOCK
from moe_autotune.planning.plan import Plan
from moe_autotune.units import MIB, format_bytes


def find_notes(plan: Plan, versions: Mapping[str, str]) -> list[str]:
    """Sentences, the gravest first. `versions` are the installed libraries'."""
    job = plan.job
    notes = [
        *_overflow(plan),
        *job.model.notes,
        *job.deployment.notes(job.model, job.gpu or plan.device),
        *_backend_choice(plan),
    ]
    notes += [*_split_blocks(plan), *_changed_cap(plan), *_static_share(plan), *_unread_memory(plan)]
    notes += [*_unmodelled_options(plan), *_small_pieces(plan)]
    for name, backend in plan.supported.items():
        notes += [f"{name}: {caveat}" for caveat in backend.space.caveats(versions)]
    return notes


def _overflow(plan: Plan) -> Iterator[str]:
    if plan.tokens.profile_run < plan.overflow_tokens:
        return
    tops = [top for one in plan.supported.values() for top in one.largest.buckets[-1:]]
    reached = "in serving" if plan.tokens.serving >= plan.overflow_tokens else "in the profile run only"
    buckets = " and in the top buckets" if max(tops, default=0) >= plan.overflow_tokens else ""
    yield (
        f"From {plan.overflow_tokens:,} tokens, an index into a GEMM's input or output passes 2^31, which breaks "
        f"kernels with 32-bit offsets. That happens {reached}{buckets}."
    )


def _backend_choice(plan: Plan) -> Iterator[str]:
    deployment, engine = plan.job.deployment, plan.job.engine
    for name, backend in plan.relevant.items():
        if backend.engine and (reason := plan.engine_refusal(name)):
            yield f"{name}: {engine.title} cannot run this shard with our tactics: {reason}."
    if not plan.deciding or not plan.tunable or deployment.backend in plan.deciding:
        return
    if deployment.moe_backend == "auto":
        choices = " or ".join(plan.choices.values())
        advice = f" {engine.backend_flag} {choices} settles it." if choices else ""
        yield f"{engine.title} picks its own kernels, perhaps none of these.{advice}"
    else:
        yield (
            f"{engine.backend_flag} {deployment.moe_backend[:60]} is not planned here, "
            f"so the verdict is for {' and '.join(plan.deciding)} instead."
        )


def _split_blocks(plan: Plan) -> Iterator[str]:
    problem, engine = plan.problems[0], plan.job.engine
    is_split = problem.intermediate_size % FP8_BLOCK and not plan.job.model.intermediate_size % FP8_BLOCK
    if problem.format.block_scaled and is_split:
        yield (
            f"TP{problem.tp_size} cuts the experts' FP8 blocks of {FP8_BLOCK}, so {engine.title} may refuse to "
            f"start, and its kernels cannot be tuned. {engine.expert_parallel_advice} keeps the blocks whole."
        )


def _static_share(plan: Plan) -> Iterator[str]:
    engine = plan.job.engine
    if engine.fills_memory_first and plan.budget.weight_bytes and plan.budget.bytes:
        yield (
            f"{engine.title} gives most of this budget to its KV cache before the first batch. "
            "With --mem-fraction-static, the budget is what that leaves."
        )


def _unread_memory(plan: Plan) -> Iterator[str]:
    for name in plan.job.ignored if plan.budget.source != "memory_budget" else ():
        if name.lstrip("-").replace("_", "-").startswith(("cpu-offload-gb", "kv-cache-memory")):
            yield f"The budget leaves out {name}, which changes what is free. Give --memory-budget."


def _unmodelled_options(plan: Plan) -> Iterator[str]:
    if names := plan.job.deployment.allocator_options.unmodelled:
        yield f"The plan leaves out the allocator's {' and '.join(names)}, so it may need more memory than is shown."


def _small_pieces(plan: Plan) -> Iterator[str]:
    for engine in plan.deciding.values():
        if engine.in_pieces and engine.piece_budget_bytes:
            yield (
                f"The plugin's pieces are this small only if `tune` was given --memory-budget "
                f"{engine.piece_budget_bytes // MIB}MiB or less."
            )


def _changed_cap(plan: Plan) -> Iterator[str]:
    stock_cap = min(DEFAULT_TUNE_MAX_NUM_TOKENS, plan.tokens.profile_run)
    for engine in plan.deciding.values():
        if engine.has_raised_cap and plan.budget.source != "memory_budget":
            yield (
                f"The engine tunes after its KV cache has taken most of this budget, and at this cap its tuner keeps "
                f"{format_bytes(engine.tuner_bytes)}. Give what is free by then as --memory-budget."
            )
        elif engine.tuner_bytes and engine.tuner_cap < stock_cap:
            yield (
                f"The engine's tuner is taken to stop at the cap too. Unpatched, it goes to {stock_cap:,} tokens "
                f"and keeps {format_bytes(engine.space.engine_tuner_bytes(stock_cap))}."
            )
