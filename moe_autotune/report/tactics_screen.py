"""A backend's candidates, for the terminal."""

from collections.abc import Mapping, Sequence

from rich.console import Console

from moe_autotune.backends.space import Compiled, Space
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import format_bytes, format_tokens
from moe_autotune.core.values import printable
from moe_autotune.report.phrases import params_text


def print_tactics(
    screen: Console,
    space: Space,
    listing: Mapping[int, Sequence[Tactic]],
    builds: Mapping[tuple[Tactic, int], Compiled | str],
) -> None:
    """`builds` holds what was compiled, or why that failed."""
    screen.print(f"{space.name} on {space.device.name}: {space.problem}", style="bold", soft_wrap=True)
    screen.print("Each bucket starts with its default; the other lines give what differs from it.")
    for tokens, tactics in listing.items():
        screen.print(f"\n{format_tokens(tokens)}", style="bold")
        lines = [
            f"{place:5}  {_build_text(builds.get((tactic, tokens)))}"
            + params_text(tactic.params, tactics[0].params if place > 1 else None)
            for place, tactic in enumerate(tactics, 1)
        ]
        screen.out("\n".join(lines))


def _build_text(build: Compiled | str | None) -> str:
    if isinstance(build, Compiled):
        shared = format_bytes(build.shared_bytes)
        return f"{build.registers:3} registers, {build.spill_bytes:3} B spilled, {shared:>9} shared  "
    return f"{printable(build)}  " if build else ""
