"""What changes between two releases, as text and as the `upgrade` of `plan --json`."""

from collections.abc import Iterator, Sequence
from typing import Any

from moe_autotune.core.records import to_record
from moe_autotune.core.units import format_bytes
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.upgrade import Upgrade
from moe_autotune.planning.what_if.remedies import Remedy, round_tokens
from moe_autotune.report.phrases import VERDICT_WORDS
from moe_autotune.report.plan_screen import remedy_lines, section_lines
from moe_autotune.server.kernel import UNKNOWN


def upgrade_record(upgrade: Upgrade) -> dict[str, Any]:
    sides = {"before": _summary(upgrade.before), "after": _summary(upgrade.after)}
    return to_record({**sides, "broken_flags": upgrade.broken_flags})


def _summary(plan: ServerPlan) -> dict[str, Any]:
    has_cache = _has_cache(plan)
    return {
        "version": plan.job.deployment.release.version,
        "verdict": plan.verdict,
        "kernel": plan.kernel.name if plan.kernel and plan.kernel.name != UNKNOWN else None,
        "kv_cache_bytes": plan.memory.kv_cache_bytes if has_cache else None,
        "kv_cache_tokens": plan.memory.kv_cache_tokens if has_cache else None,
    }


def _has_cache(plan: ServerPlan) -> bool:
    """A flag that the parser stops on is mended in a moment, so the cache is that of the mended command."""
    return len(plan.refusals) <= len(plan.job.flag_refusals) and not plan.budget.is_given


def upgrade_screen(upgrade: Upgrade, remedies: Sequence[Remedy], width: int) -> str:
    """The remedies are those of the later release."""
    old, new = _summary(upgrade.before), _summary(upgrade.after)
    job = upgrade.after.job
    heading = f"{job.engine.title} {old['version']} to {new['version']}"
    verdict = _from_to(*(VERDICT_WORDS[each["verdict"]].upper() for each in (old, new)))
    sections = {
        "Upgrade": [f"{heading}, for {job.model.name} on {job.deployment.num_gpus} x {upgrade.after.device.name}."],
        "Verdict": [verdict, *(reason.text for reason in upgrade.new_reasons)],
        "Kernel": _kernel(upgrade),
        "KV cache": [_from_to(_cache(old), _cache(new))],
        "Flags": upgrade.broken_flags or [_no_broken_flags(upgrade)],
    }
    lines = [line for label, paragraphs in sections.items() for line in section_lines(label, paragraphs, width)]
    return "\n".join([*lines, *remedy_lines(remedies, width)])


def _from_to(old: str, new: str) -> str:
    return f"Unchanged: {new}." if old == new else f"From {old} to {new}."


def _kernel(upgrade: Upgrade) -> Iterator[str]:
    old, new = (plan.kernel.name if plan.kernel else "none" for plan in (upgrade.before, upgrade.after))
    yield "Unknown on both." if old == new == UNKNOWN else _from_to(old, new)
    if kept := upgrade.kept_kernel:
        flag = upgrade.after.job.engine.kernel_flag
        yield f"That can change speed and output. {flag} {kept} keeps the earlier one, and `tune` times both."


def _cache(summary: dict[str, Any]) -> str:
    size_bytes, tokens = summary["kv_cache_bytes"], summary["kv_cache_tokens"]
    if not size_bytes:
        return "unknown" if size_bytes is None else "none"
    return format_bytes(size_bytes) + (f" (about {round_tokens(tokens):,} tokens)" if tokens else "")


def _no_broken_flags(upgrade: Upgrade) -> str:
    job = upgrade.after.job
    if job.launch is None:
        return "Not checked. Give the whole serve command."
    if not job.deployment.release.is_known:
        return "Not checked, since we do not know that release's."
    return "None stops working."
