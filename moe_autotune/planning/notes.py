"""What a reader must know before trusting a plan: hazards, assumptions, and figures that are only estimates."""

from collections.abc import Iterator, Mapping

from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.units import MIB, format_bytes
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.planning.fit.reasons import gap_reasons
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.what_if.changes import bounded_workspace
from moe_autotune.planning.what_if.remedies import round_tokens
from moe_autotune.server.kernel import UNKNOWN
from moe_autotune.server.pieces import caveat

_LEAST_CACHE_GAIN = 1.05  # pieces cost large batches about 2%
_MOVE_MEMORY = (  # how the names of unread flags and variables begin
    *("offload-", "num-gpu-blocks", "kt-weight-path", "enable-paged-experts", "enable-hisparse"),
    *("enable-unified-memory", "enable-symm-mem", "cuda-graph-config", "cuda-graph-bs-"),
    *("mm-enable-dp-encoder", "dcp-size", "decode-context-parallel-size"),
    "SGLANG-ENABLE-POST-CAPTURE-KV-SIZING",
)


def find_notes(plan: ServerPlan, versions: Mapping[str, str], *, is_brief: bool = False) -> list[str]:
    """Sentences, the gravest first. `versions` are the installed libraries'.

    A brief list leaves out the backends that the server does not run, and what the verdict has said.
    """
    job = plan.job
    if not plan.problems:
        return list(job.model.notes)
    said = plan.reasons if is_brief else []
    notes = [*_overflow(plan), *_unchecked_kernel(plan), *job.model.notes]
    notes += job.deployment.notes(job.model, job.gpu or plan.device)
    notes += [reason.text for reason in gap_reasons(job, plan.memory) if reason not in said]
    notes += [*_draft(plan), *_short_cache(plan), *_changed_cap(plan), *_unread_memory(plan)]
    notes += [*_unmodelled_options(plan), *_small_pieces(plan), *_bound(plan), *_gain_from_bound(plan)]
    running = plan.kernel.backend if plan.kernel else None
    for name, backend in plan.tuning.supported.items():
        if is_brief and name != running:
            continue
        notes += [f"{name}: {text}" for text in backend.space.caveats(versions)]
        if backend.space.engines and (reason := plan.tuning.engine_refusal(name)):
            notes.append(f"{name}: {reason}")
    return notes


def _overflow(plan: ServerPlan) -> Iterator[str]:
    in_small_pieces = plan.call and plan.call.bound_tokens < plan.overflow_tokens
    if plan.tokens.profile_run < plan.overflow_tokens or in_small_pieces:
        return
    tops = [top for one in plan.tuning.supported.values() for top in one.largest.buckets[-1:]]
    reached = "in serving" if plan.tokens.serving >= plan.overflow_tokens else "in the profile run only"
    buckets = " and in the top buckets" if max(tops, default=0) >= plan.overflow_tokens else ""
    yield (
        f"From {plan.overflow_tokens:,} tokens, an index into a GEMM's input or output passes 2^31, which breaks "
        f"kernels with 32-bit offsets. That happens {reached}{buckets}."
    )


def _unchecked_kernel(plan: ServerPlan) -> Iterator[str]:
    if plan.kernel and not (plan.kernel.checked or plan.kernel.risk or plan.kernel.name == UNKNOWN):
        yield f"Whether {plan.kernel.name} takes this model on this GPU is not checked, and its workspace is a guess."


def _draft(plan: ServerPlan) -> Iterator[str]:
    deployment = plan.job.deployment
    if deployment.may_load_whole_draft_model:  # which is a gap
        return
    if deployment.has_draft and not (deployment.loads_draft_layers and plan.job.model.body.draft_layers):
        yield "The draft model is not described here. Only the low end of the KV cache's range allows for it."


def _short_cache(plan: ServerPlan) -> Iterator[str]:
    if plan.verdict is Verdict.DOES_NOT_FIT:
        return
    request, concurrency = plan.memory.request, plan.memory.concurrency
    if request and concurrency and concurrency < 1 and request.least_cache_bytes < request.size_bytes:
        yield f"The KV cache is shorter than the context, so {plan.job.engine.title} cuts the longest request to fit."


def _unread_memory(plan: ServerPlan) -> Iterator[str]:
    if not plan.budget.is_given:
        for name in plan.job.leaves_out(_MOVE_MEMORY):
            yield f"The plan leaves out {name}, which changes where memory goes."


def _unmodelled_options(plan: ServerPlan) -> Iterator[str]:
    if names := plan.job.deployment.allocator_options.unmodelled:
        yield f"The plan leaves out the allocator's {' and '.join(names)}, so it may need more memory than is shown."


def _small_pieces(plan: ServerPlan) -> Iterator[str]:
    if plan.call and plan.call.in_pieces and plan.call.piece_budget_bytes:
        yield (
            f"The plugin's pieces are this small only if `tune` was given --memory-budget "
            f"{plan.call.piece_budget_bytes // MIB}MiB or less."
        )


def _bound(plan: ServerPlan) -> Iterator[str]:
    call, bound = plan.call, plan.job.deployment.workspace_bound
    if call and call.in_pieces and plan.job.deployment.has_draft:
        yield "A draft layer in another precision needs a tune of its own, or FlashInfer's tuner keeps a buffer for it."
    if call is None or bound is None:
        return
    if call.bound_obstacle:
        yield f"The plan counts no saving from {WORKSPACE_VARIABLE}, because {call.bound_obstacle}."
    elif call.bound_tokens >= plan.tokens.profile_run:
        yield f"{WORKSPACE_VARIABLE} changes nothing here: every batch fits in one piece."
    else:
        pieces = f"Batches run in pieces of {call.bound_tokens:,} tokens, if moe-autotune is installed on every node."
        yield f"{pieces} {caveat(bound, call.memory) or ''}".strip()


def _gain_from_bound(plan: ServerPlan) -> Iterator[str]:
    """A server that fits is offered no remedy, but its workspace still comes out of the KV cache."""
    if plan.verdict is not Verdict.FITS or plan.job.deployment.workspace_bound:
        return
    for change in bounded_workspace(plan):
        before = plan.memory.kv_cache_tokens or 0
        after = plan.replanned(plan.job.changed(change)).memory.kv_cache_tokens or 0
        if after > _LEAST_CACHE_GAIN * before:
            yield f"{change.text} would raise the KV cache to about {round_tokens(after):,} tokens: {change.effect}."


def _changed_cap(plan: ServerPlan) -> Iterator[str]:
    stock_cap = min(DEFAULT_TUNE_MAX_NUM_TOKENS, plan.tokens.profile_run)
    call = plan.call
    if call and call.late_bytes:
        yield (
            f"The engine tunes after its KV cache has taken most of this budget, and at this cap its tuner keeps "
            f"{format_bytes(call.tuner_bytes)}. Give what is free by then as --memory-budget."
        )
    elif call and call.tuner_bytes and call.tuner_cap < stock_cap:
        yield (
            f"The engine's tuner is taken to stop at the cap too. Unpatched, it goes to {stock_cap:,} tokens "
            f"and keeps {format_bytes(call.memory.tuner_bytes(stock_cap))}."
        )
