"""Printing: results go to standard output, and everything else to standard error."""

import json
from typing import TYPE_CHECKING, Any

import click

from moe_autotune.core.records import to_record

if TYPE_CHECKING:
    from rich.console import Console

_PRINTED = f"{__name__}.printed"

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")


def print_json(value: Any) -> None:
    """Only a command's first call prints, so that standard output is one object even if an error follows."""
    meta = click.get_current_context().meta
    if not meta.get(_PRINTED):
        click.echo(json.dumps(to_record(value), indent=1, allow_nan=False))
    meta[_PRINTED] = True


def console(*, stderr: bool = False) -> "Console":
    """A console that reads no markup, so that names from users' files stay text."""
    from rich.console import Console  # here, so that --json does not pay for importing it

    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 120  # logs and pipes would otherwise get 80 columns
    return made


def note(message: str) -> None:
    click.echo(message, err=True)
