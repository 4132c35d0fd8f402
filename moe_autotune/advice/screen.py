"""The advice, for the terminal."""

import io

from rich.console import Console

from moe_autotune.advice import phrases
from moe_autotune.advice.record import Advice, Status
from moe_autotune.report.cache_screen import screen_table


def print_advice(screen: Console, advice: Advice) -> None:
    """The command comes last, where it is easy to copy. No line is broken, so that it can be pasted."""

    def say(text: str = "", style: str | None = None) -> None:
        screen.print(text, style=style, soft_wrap=True)

    say(phrases.heading(advice), "bold")
    screen.print(screen_table(phrases.kernel_cells(advice)), crop=False)
    refused = ", ".join(row.label for row in advice.kernels if row.status is Status.REFUSED)
    lines = [phrases.legend(advice), phrases.class_line(advice), *phrases.reason_lines(advice, refused=False)]
    lines.append(refused and phrases.visible(f"{advice.engine} does not accept these for this job: {refused}."))
    for line in filter(None, lines):
        say(line)
    say()
    say(phrases.visible(advice.summary), "bold")
    if steps := phrases.step_cells(advice):
        screen.print(screen_table(steps))
    if advice.advised:
        say(phrases.kv_cache_line(advice.advised))
    for note in advice.notes:
        say(f"Note: {phrases.visible(note)}")
    for title, line in reversed(phrases.commands(advice, for_terminal=screen.file.isatty()).items()):
        say(f"\n{title}", "bold")
        say(f"  {line}")


def advice_text(advice: Advice) -> str:
    text = io.StringIO()
    print_advice(Console(file=text, width=120, markup=False, highlight=False, emoji=False, color_system=None), advice)
    return text.getvalue()
