"""The part of a plan's screen that concerns tuning: the budget, each backend's memory, and the buckets."""

from collections.abc import Callable, Iterator

from moe_autotune.core.buckets import MAX_TOKENS
from moe_autotune.core.units import format_bytes
from moe_autotune.planning.fit.buckets import LIMITS
from moe_autotune.planning.fit.verdict import CallPlan
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.report.phrases import VERDICT_WORDS, table_lines


def budget_lines(plan: ServerPlan) -> Iterator[str]:
    budget = plan.budget
    if budget.is_given:
        yield f"{format_bytes(budget.bytes)} for MoE scratch, {budget.explanation}"
    else:
        yield f"{format_bytes(budget.bytes - budget.shortfall_bytes)} for MoE scratch = {budget.explanation}"


def backend_table(plan: ServerPlan) -> list[str]:
    backends, title = plan.tuning.supported, plan.job.engine.title
    if not backends or plan.budget.shortfall_bytes:
        return []
    calls = list(map(plan.call_with, backends))

    def of_calls(cell: Callable[[CallPlan], str]) -> list[str]:
        return [cell(call) if call else "" for call in calls]

    def size(size_bytes: int, applies: object = True) -> str:
        return format_bytes(size_bytes) if size_bytes and applies else ""

    def safe(count: int, applies: object = True, most: int = MAX_TOKENS) -> str:
        return {0: "none", most: "any"}.get(count, f"{count:,}") if applies else ""

    reach = plan.tokens.profile_run
    differ = plan.tokens.serving != reach
    rows = {
        "Tuning": [size(one.largest.tuning_bytes) for one in backends.values()],
        "Our layer's workspace": [
            size(one.largest.runtime_workspace_bytes, one.space.serves) for one in backends.values()
        ],
        "  during a call besides": [
            size(one.largest.runtime_transient_bytes, one.space.serves) for one in backends.values()
        ],
        f"{title}'s workspace": of_calls(lambda call: size(call.profile_run_workspace_bytes)),
        "  in serving alone": of_calls(lambda call: size(call.serving_workspace_bytes, differ)),
        "  input and output besides": of_calls(lambda call: size(call.profile_run_tensor_bytes)),
        "  kept by its tuner besides": of_calls(lambda call: size(call.tuner_bytes)),
        "  verdict": of_calls(lambda call: VERDICT_WORDS[call.verdict]),
        "  largest safe batch limit": of_calls(lambda call: safe(call.safe_max_num_batched_tokens)),
        "  largest safe cap": of_calls(lambda one: safe(one.safe_tune_max_num_tokens, one.tuner_bytes, reach)),
    }
    filled = [[f"  {label}", *(cell or "-" for cell in cells)] for label, cells in rows.items() if any(cells)]
    return table_lines([["Backends", *backends], *filled], num_words=1, gap="   ")


def bucket_lines(plan: ServerPlan) -> Iterator[str]:
    """One sentence for all the backends whose buckets end alike."""
    backends = plan.tuning.supported
    if backends and not plan.tuning.tunable:
        least_bytes = min(backend.largest.tuning_bytes for backend in backends.values())
        yield f"None: tuning even one token takes a budget of {format_bytes(least_bytes)}."
        return
    ends: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for name, backend in backends.items():
        ends.setdefault((backend.largest.buckets, backend.largest.limited_by), []).append(name)
    for (buckets, limited_by), names in ends.items():
        text = f"{len(buckets)}, from 1 to {buckets[-1]:,} tokens" if buckets else "none"
        whose = f"{' and '.join(names)}: " if len(ends) > 1 else ""
        yield f"{whose}{text}, ended by {LIMITS[limited_by]}."
    if any(limited_by != "reachable_tokens" for _, limited_by in ends):
        yield _untuned(plan)


def _untuned(plan: ServerPlan) -> str:
    """How batches above the top bucket are served. An exported table gives them the engine's own rows."""
    backends, serving = plan.tuning.supported, plan.tokens.serving
    tables = [name for name, one in backends.items() if not one.space.serves]
    tactic = "the top bucket's tactic"
    if len(tables) == len(backends):
        tactic = "the engine's default tactic"
    elif tables:
        tactic += f" (in {' and '.join(tables)}, the engine's default)"
    text = f"Larger batches, up to {serving:,} tokens, stay untuned and take {tactic}."
    piece = max((one.largest.piece_tokens for one in backends.values() if one.space.serves), default=0)
    return f"{text} Our layer runs them in pieces of at most {piece:,}." if 0 < piece < serving else text
