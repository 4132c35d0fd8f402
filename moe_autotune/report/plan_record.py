"""A plan as the object that `plan --json` prints. Its keys are public."""

from collections.abc import Sequence
from typing import Any

from moe_autotune.core.records import to_record
from moe_autotune.planning.choice.payoff import find_payoff
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.what_if.remedies import Remedy
from moe_autotune.report.log_screen import log_record
from moe_autotune.server.kernel import UNKNOWN

_MODEL_KEYS = (
    *("name", "num_experts", "top_k", "hidden_size", "intermediate_size", "precision", "num_moe_layers"),
    *("per_channel", "has_bias", "sources"),
)
_SHARD_KEYS = ("ep_size", "tp_size", "num_experts", "num_local_experts", "top_k", "intermediate_size")
_KERNEL_KEYS = ("name", "experts_class", "backend", "hidden_size", "intermediate_size", "fp8_block")
_MEMORY_KEYS = (
    *("weights_bytes", "workspace_bytes", "overhead_bytes"),
    *("kv_cache_bytes", "kv_cache_range_bytes", "kv_cache_tokens"),
)
_BUCKET_KEYS = (
    *("buckets", "limited_by", "tuning_bytes"),
    *("runtime_workspace_bytes", "runtime_transient_bytes", "piece_tokens"),
)
_CALL_KEYS = (
    *("profile_run_workspace_bytes", "serving_workspace_bytes", "tuner_bytes", "tuner_peak_bytes", "verdict"),
    *("safe_max_num_batched_tokens", "safe_tune_max_num_tokens"),
    *("profile_run_tensor_bytes", "profile_run_least_bytes", "profile_run_enough_bytes", "room_bytes"),
)


def plan_record(plan: ServerPlan, remedies: Sequence[Remedy], notes: Sequence[str]) -> dict[str, Any]:
    """Where the layout cannot be, what would follow from it is null."""
    job, activation, has_layout = plan.job, plan.job.model.activation, bool(plan.problems)
    record = {
        "verdict": plan.verdict,
        "engine": job.deployment.engine,
        "release": _picked(job.deployment.release, ("version", "source", "is_known")),
        "reasons": reason_records(plan),
        "log": log_record(plan),
        "kernel": _kernel_record(plan) if has_layout else None,
        "memory": _memory_record(plan) if has_layout else None,
        "gpu": _picked(plan.device, ("name", "arch", "sm_count", "memory_bytes")),
        "model": {**_picked(job.model, _MODEL_KEYS), "activation": activation.name, "gated": activation.gated},
        "shard": _shard_record(plan) if has_layout else None,
        "tokens": _tokens_record(plan) if has_layout else None,
        "budget": _picked(plan.budget, ("bytes", "source", "explanation", "optimistic")) if has_layout else None,
        "backends": {name: _backend_record(plan, name) for name in plan.tuning.backends} if has_layout else {},
        "payoff": find_payoff(plan),
        "remedies": list(remedies),
        "notes": [*job.surprises, *notes],
        "ignored": job.ignored,
    }
    return to_record(record)


def reason_records(plan: ServerPlan) -> list[dict[str, str]]:
    return [{"kind": reason.kind, "reason": reason.text} for reason in plan.reasons]


def _kernel_record(plan: ServerPlan) -> dict[str, Any]:
    choice = plan.kernels
    chosen, default = (each if each and each.name != UNKNOWN else None for each in (choice.chosen, choice.default))
    return {
        **(_picked(chosen, _KERNEL_KEYS) if chosen else dict.fromkeys(_KERNEL_KEYS)),
        "default": default.name if default else None,
        "alternatives": [kernel.name for kernel in choice.alternatives],
    }


def _memory_record(plan: ServerPlan) -> dict[str, Any]:
    memory = plan.memory
    return {
        **_picked(memory, _MEMORY_KEYS),
        "request_bytes": memory.request.size_bytes if memory.request else None,
        "max_model_len": memory.limits.length,
    }


def _shard_record(plan: ServerPlan) -> dict[str, Any]:
    shares = [{"num_local_experts": each.num_local_experts, "ep_ranks": list(each.ep_ranks)} for each in plan.problems]
    return {**_picked(plan.problems[0], _SHARD_KEYS), "problems": shares}


def _tokens_record(plan: ServerPlan) -> dict[str, Any]:
    tokens = _picked(plan.tokens, ("serving", "profile_run", "batch_limit", "explanation"))
    return {**tokens, "int32_overflow_from": plan.overflow_tokens}


def _backend_record(plan: ServerPlan, name: str) -> dict[str, Any]:
    backend = plan.tuning.backends[name]
    if backend.unsupported:
        return {"unsupported": backend.unsupported, "buckets": []}
    record = _picked(backend.largest, _BUCKET_KEYS)
    if call := plan.call_with(name):
        record["engine"] = _picked(call, _CALL_KEYS)
    return record


def _picked(source: object, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(source, key) for key in keys}
