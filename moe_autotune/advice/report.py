"""The advice for the terminal, and for a page."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console

from moe_autotune.advice import phrases
from moe_autotune.advice.record import Advice, Status
from moe_autotune.report.cache_screen import screen_table
from moe_autotune.report.page import element, environment_line, table

Cells = Sequence[Mapping[str, str]]
Line = str | Cells


class Bold(str):
    """A line that stands out."""


def visible(text: str) -> str:
    """Without the control characters of a user's text. A quoted word in a command may hold a new line."""
    return "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)


def print_lines(screen: Console, lines: Iterable[Line]) -> None:
    """No line is broken, so that a command can be pasted."""
    for line in lines:
        if isinstance(line, str):
            screen.print(visible(line), style="bold" if isinstance(line, Bold) else None, soft_wrap=True)
        elif line:
            cells = [{visible(heading): visible(text) for heading, text in row.items()} for row in line]
            screen.print(screen_table(cells), crop=False)


def print_advice(screen: Console, advice: Advice) -> None:
    print_lines(screen, _screen_lines(advice, for_terminal=screen.file.isatty()))


def advice_text(advice: Advice) -> str:
    text = io.StringIO()
    print_advice(Console(file=text, width=120, markup=False, highlight=False, emoji=False, color_system=None), advice)
    return text.getvalue()


def advice_parts(advice: Advice) -> Iterator[str]:
    """As HTML."""
    return map(visible, _page_parts(advice))


def _screen_lines(advice: Advice, *, for_terminal: bool) -> Iterator[Line]:
    """The command comes last, where it is easy to copy."""
    yield Bold(phrases.heading(advice))
    yield phrases.kernel_cells(advice)
    yield from phrases.kernel_lines(advice)
    if refused := [row.label for row in advice.kernels if row.status is Status.REFUSED]:
        yield f"{advice.engine} does not accept these for this job: {', '.join(refused)}."
    yield Bold(f"\n{advice.summary}")
    yield phrases.step_cells(advice)
    if advice.advised:
        yield phrases.kv_cache_line(advice.advised)
    yield from (f"Note: {note}" for note in advice.notes)
    for title, line in phrases.commands(advice, for_terminal=for_terminal).items():
        yield Bold(f"\n{title}")
        yield f"  {line}"


def _page_parts(advice: Advice) -> Iterator[str]:
    yield element("h2", phrases.heading(advice))
    yield environment_line(advice.measured_with)
    yield element("h3", advice.summary)
    for title, line in phrases.commands(advice).items():
        yield element("p", title)
        yield element("pre", line)
    if steps := phrases.step_cells(advice):
        yield table(steps)
    if advice.advised:
        yield element("p", phrases.kv_cache_line(advice.advised))
    yield from (element("p", note) for note in advice.notes)
    yield element("h3", "Every kernel")
    yield table(phrases.kernel_cells(advice))
    for line in (*phrases.kernel_lines(advice), *phrases.reason_lines(advice, refused=True)):
        yield element("p", line)
