"""A result for the terminal, for a page, and for a pull request."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from moe_autotune.advice.phrases import visible
from moe_autotune.bench import phrases
from moe_autotune.bench.chart import gain_chart
from moe_autotune.bench.record import Result
from moe_autotune.bench.verdict import judge_all
from moe_autotune.report.cache_screen import screen_table
from moe_autotune.report.page import element, environment_line, table
from moe_autotune.report.phrases import WORD_COLUMNS

if TYPE_CHECKING:
    from rich.console import Console


def print_result(screen: "Console", result: Result) -> None:
    """The verdict comes last, and so the best side next to it."""

    def say(text: str = "", style: str | None = None) -> None:
        screen.print(text, style=style, soft_wrap=True)

    say(phrases.heading(result), "bold")
    judgements = judge_all(result)
    for judgement in reversed(judgements):
        if rows := phrases.cells(result, judgement):
            screen.print(screen_table(rows), crop=False)
        for line in phrases.side_lines(result, judgement):
            say(line)
        if judgement is not judgements[0]:
            say(phrases.verdict_line(result, judgement))
        say()
    if result.rounds:
        say(phrases.legend(result))
    for note in phrases.notes(result):
        say(f"Note: {note}")
    say(f"\n{phrases.summary(result)}", "bold")


def result_parts(result: Result) -> Iterator[str]:
    """As HTML."""
    yield element("h2", phrases.heading(result))
    yield environment_line(result.measured_with)
    yield element("pre", visible(result.command))
    caption = "Gain: a dot for each round, a bar for the 95% interval."
    for index, judgement in enumerate(judge_all(result)):
        yield element("h3", phrases.verdict_line(result, judgement) if index else phrases.summary(result))
        if judgement.figures:
            yield gain_chart(judgement.figures, f"{phrases.MADE_UP} {caption}" if result.is_made_up else caption)
            yield table(phrases.cells(result, judgement))
        yield from (element("p", line) for line in phrases.side_lines(result, judgement))
    yield from (element("p", line) for line in (phrases.legend(result), *phrases.notes(result)))


def markdown(result: Result) -> str:
    versions = result.measured_with.versions
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items() if not name.endswith("_kernels"))
    command = "\n".join(f"    {line}" for line in visible(result.command).splitlines())
    blocks = [f"### {_text(phrases.heading(result))}", command]
    for index, judgement in enumerate(judge_all(result)):
        verdict = phrases.verdict_line(result, judgement) if index else phrases.summary(result)
        blocks.append(f"**{_text(verdict)}**")
        if rows := phrases.cells(result, judgement):
            blocks.append(_markdown_table(rows))
        blocks.append("\n".join(f"- {_text(line)}" for line in phrases.side_lines(result, judgement)))
    closing = [phrases.legend(result), *phrases.notes(result), f"Measured by moe-autotune, with {libraries}."]
    return "\n\n".join([*blocks, _text(" ".join(closing))]) + "\n"


def _markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    rule = ["---" if heading in WORD_COLUMNS else "--:" for heading in rows[0]]
    lines = [list(map(_text, rows[0])), rule, *(list(map(_text, row.values())) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """So that a model's name or a path stays text. An underscore within a word is text already."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
