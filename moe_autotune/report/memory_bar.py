"""Where one GPU's memory goes, as parts of one bar."""

from typing import NamedTuple

import click

from moe_autotune.core.units import GIB, format_bytes
from moe_autotune.planning.plan import ServerPlan


class Part(NamedTuple):
    name: str
    size_bytes: int
    mark: str  # so that the bar reads without colours too
    colour: str


def memory_parts(plan: ServerPlan) -> list[Part]:
    """They add up to the GPU's memory, or to more where the server does not fit."""
    memory = plan.memory
    is_sized = memory.stage.is_sized
    parts = [
        Part("weights" if is_sized else "known weights", memory.stage.weights_bytes, "#", "blue"),
        Part("MoE workspace", memory.workspace_bytes, "%", "magenta"),
        Part("overhead", memory.overhead_bytes, "+", "yellow"),
        Part("KV cache", memory.kv_cache_bytes or 0, "=", "green"),
    ]
    rest_bytes = max(memory.total_bytes - sum(part.size_bytes for part in parts), 0)
    parts.append(Part("kept free" if is_sized else "unknown", rest_bytes, ".", "white"))
    return [part for part in parts if part.size_bytes]


def bar_lines(plan: ServerPlan, width: int) -> list[str]:
    """The bar and its legend. Its closing bracket is the end of the GPU's memory."""
    parts, total_bytes = memory_parts(plan), plan.memory.total_bytes
    size = f" {format_bytes(total_bytes)} per GPU"
    cells = min(width - len(size) - 2, 72)
    cell_bytes = max(total_bytes, sum(part.size_bytes for part in parts)) / cells
    counts = [max(round(part.size_bytes / cell_bytes), 1) for part in parts]
    counts[counts.index(max(counts))] += cells - sum(counts)
    marks = [
        click.style(part.mark, fg=part.colour) for part, count in zip(parts, counts, strict=True) for _ in range(count)
    ]
    marks.insert(round(total_bytes / cell_bytes), "]")
    return [f"[{''.join(marks)}{size}", *_legend(parts, width)]


def _legend(parts: list[Part], width: int) -> list[str]:
    lines = [""]
    for part in parts:
        entry = f"{click.style(part.mark, fg=part.colour)} {part.name} {part.size_bytes / GIB:.1f}"
        if lines[-1] and len(click.unstyle(f"{lines[-1]}   {entry}")) > width:
            lines.append("")
        lines[-1] = f"{lines[-1]}   {entry}".strip()
    return lines
