"""What a server's log showed, beside its plan: as paragraphs, and as the `log` of `plan --json`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from moe_autotune.core.units import format_bytes
from moe_autotune.planning.logged.plan import LoggedPlan
from moe_autotune.planning.logged.start import LoggedStart
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.planning.what_if.remedies import round_tokens
from moe_autotune.server.start_log import Cause, StartLog, Tuning

_OTHER_MODEL = 0.15  # the share by which weights must differ to suggest it
_TUNING_WORDS = {
    Tuning.PLUGIN: "ran with our results, through our plugin",
    Tuning.TABLE: "ran with a tuned table from the folder that it was given",
    Tuning.BUNDLED_TABLE: "ran with a tuned table that comes with the engine",
    Tuning.ENTRIES: "ran with the tuned entries of an export",
    Tuning.TUNER: "ran with what FlashInfer's own tuner found",
    Tuning.DEFAULTS: "ran with default settings, since the engine has no tuned table for it",
}


def log_record(plan: ServerPlan) -> dict[str, Any] | None:
    """An error that we cannot explain may say anything, so its line stays off what may become a file."""
    if (start := plan.job.logged) is None:
        return None
    log, failure = start.log, start.log.failure
    keys = ("outcome", "cause", "phase", "kernel", "weights_bytes", "kv_cache_bytes", "kv_cache_tokens", "tuning")
    return {
        **{key: getattr(log, key) for key in keys},
        "explanation": failure.explanation if failure else None,
        "line": failure.line if failure and failure.cause is not Cause.OTHER else None,
        "is_changed": plan.is_changed if isinstance(plan, LoggedPlan) else bool(start.job) or start.is_overruled,
        "measured": _measured(plan),
        "notes": list(_notes(plan, start)),
    }


def log_paragraphs(plan: ServerPlan) -> Iterator[str]:
    if (start := plan.job.logged) is None:
        return
    log, failure = start.log, start.log.failure
    title = " ".join(filter(None, [plan.job.engine.title, log.version]))
    is_in_verdict = isinstance(plan, LoggedPlan) and not plan.is_changed
    if log.is_started:
        yield f"{title} started." + (f" Later, {failure.explanation}" if failure else "")
    elif failure:
        yield f"{title} did not start." + ("" if is_in_verdict else f" {failure.explanation}")
    else:
        yield f"{title} had neither started nor failed when the log ends, {log.phase.words}."
    if failure:
        yield f"> {failure.line}"
    yield from _figures(log, _unaided(start, plan))
    if log.tuning:
        yield f"The MoE layer {_TUNING_WORDS[log.tuning]}."
    elif log.is_started:
        yield "It does not show whether the MoE layer ran with tuned settings."
    yield from (f"> {warning}" for warning in log.plugin_warnings)
    yield from _notes(plan, start)


def _unaided(start: LoggedStart, plan: ServerPlan) -> ServerPlan | None:
    """The logged server's plan by arithmetic alone, if we know its GPU."""
    if start.job is None:
        return None
    device = plan.device if start.was_on(plan.device) else start.job.gpu
    return make_plan(replace(start.job, gpu=device), device) if device else None


def _figures(log: StartLog, unaided: ServerPlan | None) -> Iterator[str]:
    def beside(planned: object) -> str:
        return f" (planned without the log: {planned})." if planned else "."

    memory = unaided.memory if unaided and not unaided.refusals else None
    if log.kernel:
        yield f"Kernel: {log.kernel}" + beside(unaided and unaided.kernel and unaided.kernel.name)
    if log.weights_bytes is not None:
        planned = memory and memory.weights_bytes and format_bytes(memory.weights_bytes)
        yield f"Weights: {format_bytes(log.weights_bytes)}" + beside(planned)
    if cache := _cache(log.kv_cache_bytes, log.kv_cache_tokens):
        tokens = memory.kv_cache_tokens if memory and log.kv_cache_tokens else None
        planned = memory and _cache(memory.kv_cache_bytes, round_tokens(tokens) if tokens else None)
        yield f"KV cache: {cache}" + beside(planned)


def _cache(size_bytes: int | None, tokens: int | None) -> str:
    parts = [None if size_bytes is None else format_bytes(size_bytes), None if tokens is None else f"{tokens:,} tokens"]
    return ", ".join(filter(None, parts))


def _measured(plan: ServerPlan) -> list[str]:
    """The parts of the plan's memory that come from the log."""
    if not isinstance(plan, LoggedPlan):
        return []
    holds = {"weights": plan.holds_weights and plan.log.weights_bytes, "overhead": plan.holds_overhead}
    return [name for name, is_measured in holds.items() if is_measured]


def _notes(plan: ServerPlan, start: LoggedStart) -> Iterator[str]:
    log = start.log
    yield from start.notes
    if start.job is None:
        return
    if not isinstance(plan, LoggedPlan):
        yield f"That server's GPU was no {plan.device.name}, so this plan takes only its flags."
        return
    planned_bytes = plan.logged.estimate.weights_bytes
    if log.weights_bytes and planned_bytes and abs(log.weights_bytes / planned_bytes - 1) > _OTHER_MODEL:
        yield f"Its weights are far from those of {start.job.model.name}. If it ran another model, give --model."
    if plan.is_changed and (log.weights_bytes or log.kv_cache_bytes):
        parts = " and ".join(_measured(plan))
        yield f"This plan has other flags, and takes {f'the {parts}' if parts else 'no figure'} from the log."
