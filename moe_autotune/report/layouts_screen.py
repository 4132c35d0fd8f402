"""Ranked layouts as a table, and as the object that `layouts --json` prints."""

import textwrap
from collections.abc import Sequence
from typing import Any

import click

from moe_autotune.core.records import to_record
from moe_autotune.core.units import format_bytes
from moe_autotune.planning.what_if.layouts import RANKING, PlannedLayout
from moe_autotune.planning.what_if.remedies import round_tokens
from moe_autotune.report.phrases import VERDICT_COLOURS, VERDICT_WORDS
from moe_autotune.report.plan_record import reason_records

_MOST_ROWS = 16
_WIDTH = 110
_CAUSES = {"refused": "refused", "weights": "weights", "workspace": "workspace", "kv_cache": "KV cache"}


def layouts_record(layouts: Sequence[PlannedLayout], fewer: PlannedLayout | None) -> dict[str, Any]:
    record = {
        "layouts": [_layout_record(layout) for layout in layouts],
        "ranked_by": RANKING,
        "fewer_gpus": fewer and {**_layout_record(fewer), "num_gpus": fewer.plan.job.deployment.num_gpus},
    }
    return to_record(record)


def _layout_record(layout: PlannedLayout) -> dict[str, Any]:
    plan = layout.plan
    return {
        "flags": layout.flags,
        "verdict": plan.verdict,
        "kernel": plan.kernel.name if plan.kernel else None,
        "kv_cache_tokens": layout.kv_cache_tokens,
        "weights_bytes": plan.memory.weights_bytes,
        "reasons": reason_records(plan),
    }


def layouts_screen(layouts: Sequence[PlannedLayout], fewer: PlannedLayout | None) -> str:
    first = layouts[0].plan
    job = first.job
    heading = f"{job.model.name} with {job.engine.title} on {job.deployment.num_gpus} x {first.device.name}"
    notes = [
        f"Ranked {RANKING}. Speed is not measured.",
        "For a layout's memory and remedies, add its flags to `moe-autotune plan`.",
    ]
    if len(layouts) > _MOST_ROWS:
        notes.insert(0, f"{len(layouts) - _MOST_ROWS} more are in --json.")
    if fewer:
        gpus = fewer.plan.job.deployment.num_gpus
        notes.append(f"It also fits on {gpus}, with {fewer.flags}, so these GPUs could run separate servers.")
    notes += dict.fromkeys(reason.text for reason in first.reasons if reason.is_gap)
    notes += [f"{job.engine.title} refuses even the first layout. {text}" for text in first.refusals]
    footer = "\n".join(textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in notes)
    return "\n\n".join([click.style(heading, bold=True), _table(layouts[:_MOST_ROWS]), footer])


def _table(layouts: Sequence[PlannedLayout]) -> str:
    rows = [("Flags", "Verdict", "Kernel", "Weights per GPU", "KV cache tokens"), *map(_cells, layouts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row, layout in zip(rows, [None, *layouts], strict=True):
        words = [cell.ljust(width) for cell, width in zip(row[:3], widths, strict=False)]
        figures = [cell.rjust(width) for cell, width in zip(row[3:], widths[3:], strict=True)]
        if layout:
            words[1] = click.style(words[1], fg=VERDICT_COLOURS[layout.plan.verdict])
        lines.append("   ".join([*words, *figures]))
    return "\n".join([click.style(lines[0], bold=True), *lines[1:]])


def _cells(layout: PlannedLayout) -> tuple[str, ...]:
    plan, tokens = layout.plan, layout.kv_cache_tokens
    verdict = VERDICT_WORDS[plan.verdict]
    if cause := next((reason for reason in plan.reasons if reason.verdict is plan.verdict), None):
        verdict += f" ({_CAUSES[cause.kind]})"
    weights_bytes = plan.memory.weights_bytes
    return (
        layout.flags,
        verdict,
        plan.kernel.name if plan.kernel else "-",
        format_bytes(weights_bytes) if weights_bytes else "-",
        f"{round_tokens(tokens):,}" if tokens else "-",
    )
