"""A plan as a picture: where a GPU's memory goes, and the MoE kernel's scratch against tokens."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.requirements import require
from moe_autotune.core.units import GIB, MIB, format_bytes
from moe_autotune.planning.fit.buckets import tuning_bytes
from moe_autotune.planning.fit.verdict import CallPlan, Verdict
from moe_autotune.planning.plan import ServerPlan
from moe_autotune.planning.tuning_plan import BackendPlan
from moe_autotune.report.memory_bar import memory_parts
from moe_autotune.report.phrases import VERDICT_WORDS

FORMATS = (".png", ".svg", ".pdf")

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_ENGINE, _TUNING, _LAYER, _INK = "#D55E00", "#0072B2", "#009E73", "#333333"
_PART_COLOURS = {"#": _TUNING, "%": _ENGINE, "+": "#E69F00", "=": _LAYER, ".": "#DDDDDD"}
_WORKSPACE_WORDS = {**VERDICT_WORDS, Verdict.AT_RISK: "is at risk"}
_DOUBLINGS = 7  # how far the token axis reaches below the largest call
_POINTS = 120
_LABEL_SPAN = 3  # about how wide a label is on the token axis, as a ratio


def write_plan_plot(plan: ServerPlan, path: Path) -> None:
    """Draw the plan into a PNG, SVG or PDF file."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot plot to {path}: its name must end in {', '.join(FORMATS)}.")
    content = io.BytesIO()
    draw_plan(plan).savefig(content, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, content.getvalue())


def draw_plan(plan: ServerPlan) -> Any:
    """A matplotlib figure: the GPU's memory as a bar, and a panel for the engine's kernel or each --backend."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("Plots need matplotlib: pip install matplotlib.") from None
    require("matplotlib")

    panels = _panels(plan)
    has_bar = not plan.budget.is_given
    heights = [4.2] * len(panels)
    if has_bar:
        heights.insert(0, 1.1)
    if not heights:
        raise InputError("There is nothing to plot, since no kernel runs these experts. Leave out --plot to see why.")
    figure = Figure(figsize=(9, 0.6 + 1.2 * sum(heights)), layout="constrained")
    title = f"{plan.job.model.name[:40]} on {plan.device.name[:40]}: {VERDICT_WORDS[plan.verdict]}"
    figure.suptitle(title, parse_math=False, fontweight="bold", wrap=True)
    all_axes = list(figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0])
    if has_bar:
        _draw_bar(all_axes.pop(0), plan)
    for axes, (call, backend) in zip(all_axes, panels, strict=True):
        _Panel(axes, plan, call, backend).draw()
    return figure


def _panels(plan: ServerPlan) -> list[tuple[CallPlan | None, BackendPlan | None]]:
    if plan.job.backends:
        return [(plan.call_with(name), backend) for name, backend in plan.tuning.supported.items()]
    if plan.kernel is None:
        return []
    return [(plan.call, plan.tuning.supported.get(plan.kernel.backend or ""))]


def _draw_bar(axes: Any, plan: ServerPlan) -> None:
    start_gib = 0.0
    for part in memory_parts(plan):
        size_gib = part.size_bytes / GIB
        axes.barh(0, size_gib, left=start_gib, color=_PART_COLOURS[part.mark], label=f"{part.name} {size_gib:.1f}")
        start_gib += size_gib
    total_gib = plan.memory.total_bytes / GIB
    axes.axvline(total_gib, color=_INK, linewidth=2)
    axes.set_title(f"One GPU's {total_gib:.1f} GiB", loc="left")
    axes.set(xlim=(0, 1.01 * max(start_gib, total_gib)), yticks=[])
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.3), ncols=5, frameon=False, handlelength=1)


class _Panel:
    """Scratch memory against tokens, for an engine's call, a backend's tuning, or both."""

    def __init__(self, axes: Any, plan: ServerPlan, call: CallPlan | None, backend: BackendPlan | None) -> None:
        self.axes, self.plan, self.call, self.backend = axes, plan, call, backend
        self.reach = plan.tokens.profile_run
        self.cap = plan.job.tune_max_num_tokens if backend else None
        self.top_bucket = max(backend.largest.buckets, default=0) if backend else 0
        self.first = max(min(self.reach >> _DOUBLINGS, (self.top_bucket or self.reach) // 4), 1)
        call_bytes = call.profile_run_least_bytes + call.tuner_bytes if call else 0
        self.highest_bytes = 1.3 * max(plan.budget.bytes, call_bytes, backend.largest.tuning_bytes if backend else 0)
        self.unit, self.unit_name = (GIB, "GiB") if self.highest_bytes > 2 * GIB else (MIB, "MiB")

    def draw(self) -> None:
        axes, call, backend = self.axes, self.call, self.backend
        if call:
            self._engines(call)
        if backend and self.top_bucket:
            self._ours(backend)
        self._limits()
        name = backend.space.name if backend else call.memory.name if call else ""
        verdict = f": its workspace alone {_WORKSPACE_WORDS[call.verdict]}" if call else ""
        axes.set_title(name + verdict, loc="left", pad=18)
        axes.set_xscale("log", base=2)
        axes.set(xlim=(self.first, 1.6 * max(self.reach, self.cap or 0)), ylim=(0, self.highest_bytes / self.unit))
        axes.set(xlabel=f"Tokens in one call, up to {self.plan.tokens.explanation}")
        axes.set(ylabel=f"Scratch memory per GPU ({self.unit_name})")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False, handlelength=4)

    def _ours(self, backend: BackendPlan) -> None:
        space, buckets = backend.space, backend.largest
        label = f"Tuning: {format_bytes(buckets.tuning_bytes)} at the top bucket"
        self._curve(lambda tokens: tuning_bytes(space, tokens), self.top_bucket, _TUNING, label)
        if space.serves:
            label = f"Our layer, in pieces: {format_bytes(space.scratch_bytes(buckets.piece_tokens))}"
            self._curve(lambda n: space.scratch_bytes(min(n, buckets.piece_tokens)), self.reach, _LAYER, label)

    def _engines(self, call: CallPlan) -> None:
        title, kept = self.plan.job.engine.title, call.tuner_bytes
        label = f"{title}'s workspace: {format_bytes(call.profile_run_workspace_bytes)}"
        label += f", plus {format_bytes(kept)} for its tuner" if kept else ""
        self._curve(lambda tokens: kept + call.workspace_bytes(tokens), self.reach, _ENGINE, label, ":")
        total = format_bytes(kept + call.profile_run_least_bytes)
        label = f"With {format_bytes(call.profile_run_tensor_bytes)} of input and output, and rounding: {total}"
        self._curve(lambda tokens: kept + call.least_bytes(tokens), self.reach, _ENGINE, label)
        if call.free_bytes < call.budget_bytes:
            label = f"Left by the KV cache: {format_bytes(call.free_bytes)}"
            self.axes.axhline(call.free_bytes / self.unit, color=_INK, linestyle="-.", label=label)
        if call.profile_run_enough_bytes > call.profile_run_least_bytes:
            label = f"If freed segments stay pinned: {format_bytes(kept + call.profile_run_enough_bytes)}"
            self._curve(lambda tokens: kept + call.enough_bytes(tokens), self.reach, _ENGINE, label, "--")

    def _curve(self, size_bytes: Callable[[int], int], last: int, colour: str, label: str, style: str = "-") -> None:
        tokens = sorted({round(self.first * (last / self.first) ** (step / _POINTS)) for step in range(_POINTS + 1)})
        sizes = [size_bytes(count) / self.unit for count in tokens]
        self.axes.plot(tokens, sizes, style, color=colour, label=label, linewidth=2, marker="o", markevery=[-1])

    def _limits(self) -> None:
        axes, tokens, budget = self.axes, self.plan.tokens, self.plan.budget.bytes
        text = {"color": _INK, "textcoords": "offset points"}
        axes.axhspan(budget / self.unit, self.highest_bytes / self.unit, color=_INK, alpha=0.06, linewidth=0)
        axes.axhline(budget / self.unit, color=_INK)
        axes.annotate(f"Budget {format_bytes(budget)}", (self.first, budget / self.unit), (5, 5), **text)
        marks: dict[int, list[str]] = {}
        for name, count in (("cap", self.cap), ("serving", tokens.serving), ("reachable", self.reach)):
            if count and count >= self.first and (name != "serving" or count < self.reach):
                marks.setdefault(count, []).append(name)
        previous, row = 0, 0
        for count, names in sorted(marks.items()):
            axes.axvline(count, color=_INK, linestyle=":", linewidth=1)
            # Above the panel, clear of the curves, and a row higher where the last label is in the way.
            row = row + 1 if count < _LABEL_SPAN * previous else 0
            label = f"{' and '.join(names).capitalize()} {count:,}"
            axes.annotate(label, (count, self.highest_bytes / self.unit), (0, 4 + 12 * row), ha="center", **text)
            previous = count
