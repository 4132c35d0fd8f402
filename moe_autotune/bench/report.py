"""A result for the terminal, for a page, and for a pull request."""

import re
from collections.abc import Iterator

from moe_autotune.advice.report import Bold, Cells, Line, visible
from moe_autotune.bench import phrases
from moe_autotune.bench.chart import gain_chart
from moe_autotune.bench.record import Result
from moe_autotune.bench.verdict import judge_all
from moe_autotune.report.page import element, environment_line, table
from moe_autotune.report.phrases import WORD_COLUMNS


def result_lines(result: Result) -> Iterator[Line]:
    """For the terminal. The verdict comes last, and so the best side next to it."""
    yield Bold(phrases.heading(result))
    judgements = judge_all(result)
    for judgement in reversed(judgements):
        if judgement.figures:
            yield phrases.cells(result, judgement)
        yield from phrases.side_lines(result, judgement)
        if judgement is not judgements[0]:
            yield phrases.verdict_line(result, judgement)
        yield ""
    if result.rounds:
        yield phrases.legend(result)
    yield from (f"Note: {note}" for note in phrases.notes(result))
    yield Bold(f"\n{phrases.summary(result)}")


def result_parts(result: Result) -> Iterator[str]:
    """As HTML."""
    return map(visible, _page_parts(result))


def _page_parts(result: Result) -> Iterator[str]:
    yield element("h2", phrases.heading(result))
    yield environment_line(result.measured_with)
    yield element("pre", result.command)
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
        if judgement.figures:
            blocks.append(_markdown_table(phrases.cells(result, judgement)))
        blocks.append("\n".join(f"- {_text(line)}" for line in phrases.side_lines(result, judgement)))
    closing = [phrases.legend(result), *phrases.notes(result), f"Measured by moe-autotune, with {libraries}."]
    return "\n\n".join([*blocks, _text(" ".join(closing))]) + "\n"


def _markdown_table(rows: Cells) -> str:
    rule = ["---" if heading in WORD_COLUMNS else "--:" for heading in rows[0]]
    lines = [list(map(_text, rows[0])), rule, *(list(map(_text, row.values())) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    """So that a model's name or a path stays text. An underscore within a word is text already."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(visible(text).split()))
