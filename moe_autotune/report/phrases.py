"""Wording that the screens and the pages share."""

import statistics
from collections.abc import Sequence

import click

from moe_autotune.backends import find_backend
from moe_autotune.cache import BackendResult, TacticCache, Winner
from moe_autotune.core.tactic import Params
from moe_autotune.core.units import format_bytes, format_latency
from moe_autotune.core.values import printable
from moe_autotune.planning.fit.buckets import LIMITS
from moe_autotune.planning.fit.verdict import Verdict

# The headings of columns that hold words, not figures.
WORD_COLUMNS = ("Winner", "Tactic", "Reason", "Case", "Sizes", "Status", "Kernel", "Phase", "Load", "Metric")
VERDICT_WORDS = {Verdict.FITS: "fits", Verdict.AT_RISK: "at risk", Verdict.DOES_NOT_FIT: "does not fit"}
VERDICT_COLOURS = {Verdict.FITS: "green", Verdict.AT_RISK: "yellow", Verdict.DOES_NOT_FIT: "red"}


def listed(words: Sequence[str], conjunction: str) -> str:
    """As in "a, b or c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def table_lines(rows: Sequence[Sequence[str]], *, num_words: int, gap: str) -> list[str]:
    """The first row is the heading. The first `num_words` columns align left, and the figures after them right."""
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - len(click.unstyle(cell)))
        return cell + padding if column < num_words else padding + cell

    heading, *lines = (gap.join(padded(*each) for each in enumerate(row)) for row in rows)
    return [click.style(heading, bold=True), *lines]


def params_text(params: Params, default: Params | None = None) -> str:
    """A tactic's parameters; given the default's, only those that differ."""
    shown = {name: value for name, value in params.items() if default is None or default.get(name) != value}
    return " ".join(printable(f"{name}={value}") for name, value in shown.items())


def memory_text(size_bytes: int | None) -> str:
    return "" if size_bytes is None else format_bytes(size_bytes)


def winner_cells(winner: Winner, *, brief: bool = False) -> dict[str, str]:
    """A bucket's row in a table. With `brief`, the winner is given by how it differs from the default."""
    if winner.params == winner.default_params:
        tactic = "default" if brief else f"{params_text(winner.params)} (default)"
    else:
        tactic = params_text(winner.params, winner.default_params if brief else None)
    return {
        "Bucket": f"{winner.tokens:,}",
        "Winner": tactic,
        "Latency": format_latency(winner.latency_us),
        "Spread": f"{winner.spread_us / winner.latency_us:.1%}" if winner.spread_us else "",
        "Gain": f"{winner.gain:.2f}x",
        "Workspace": memory_text(winner.workspace_bytes),
        "Measured": memory_text(winner.peak_bytes),
    }


def result_heading(cache: TacticCache, backend: str) -> str:
    gain = statistics.geometric_mean(winner.gain for winner in cache.backends[backend].winners)
    recommended = " (recommended)" if backend == cache.recommended and len(cache.backends) > 1 else ""
    return f"{backend}{recommended}: {gain:.2f}x the default, as a geometric mean"


def result_notes(backend: str, result: BackendResult) -> list[str]:
    lines = [f"The buckets end at {LIMITS.get(result.limited_by) or printable(result.limited_by)}."]
    if find_backend(backend).serves:
        lines[0] += f" Batches above {result.piece_tokens:,} tokens run in pieces."
    if result.settings:
        lines.append("Tuned with " + ", ".join(printable(" ".join(item)) for item in result.settings.items()) + ".")
    return lines
