"""A cache, for the terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from moe_autotune.backends import find_backend
from moe_autotune.cache import Rejection, TacticCache
from moe_autotune.core.values import printable
from moe_autotune.report.phrases import WORD_COLUMNS, params_text, result_heading, result_notes, winner_cells
from moe_autotune.report.standing import Standings, standing_lines

_MOST_PARAMS_IN_FULL = 3
_BRIEF = "Winners are given by how they differ from the default; `show --json` has them whole."


def print_cache(
    screen: Console, cache: TacticCache, path: Path, standings: Standings, *, rejections: bool = False
) -> None:
    libraries = dict.fromkeys(name for backend in cache.backends for name in find_backend(backend).depends_on)
    versions = ", ".join(f"{name} {cache.environment.versions.get(name, 'none')}" for name in libraries)
    screen.print(f"Cache    {path}", style="bold", soft_wrap=True)
    screen.print(f"Problem  {printable(str(cache.problem))}", soft_wrap=True)
    screen.print(f"Device   {printable(cache.environment.device.name)}; {printable(versions)}", soft_wrap=True)
    for line in standing_lines(standings):
        screen.print(line, style="bold yellow", soft_wrap=True)
    for name, result in cache.backends.items():
        brief = len(result.winners[0].params) > _MOST_PARAMS_IN_FULL
        screen.print(f"\n{result_heading(cache, name)}", style="bold")
        screen.print(screen_table([winner_cells(winner, brief=brief) for winner in result.winners]))
        if brief:
            screen.print(_BRIEF, soft_wrap=True)
        for line in [*result_notes(name, result), *_rejection_lines(result.rejections, rejections)]:
            screen.print(line, soft_wrap=True)
    screen.print()


def screen_table(rows: Sequence[Mapping[str, str]]) -> Table:
    """The first row's keys are the headings."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in rows[0]:
        words = heading in WORD_COLUMNS
        table.add_column(heading, justify="left" if words else "right", no_wrap=not words, overflow="fold")
    for row in rows:
        table.add_row(*row.values())
    return table


def _rejection_lines(rejections: Sequence[Rejection], in_full: bool) -> list[str]:
    if not rejections:
        return ["No tactic was rejected."] if in_full else []
    if in_full:
        return [f"Rejected at {r.tokens:,}: {params_text(r.params)}: {printable(r.reason)}" for r in rejections]
    kinds = Counter(printable(rejection.reason.partition(":")[0]) for rejection in rejections)
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    return [f"Rejected: {counts}. `moe-autotune show --rejections` lists them."]
