"""Flags that belong to another of our commands. Taking one for the engine's would ignore what the user asked for."""

from collections.abc import Iterable

import click

from moe_autotune.core.errors import InputError

# The engines have these too, so in a serve command they are the engine's.
ENGINE_FLAGS = ("--device", "--seed")


def refuse_foreign_flags(ctx: click.Context, flags: Iterable[str], *, in_serve_command: bool = False) -> None:
    """Refuse the first of these unread flags that one of our commands has."""
    for typed in flags:
        flag = typed.replace("_", "-").lower() if typed.startswith("--") else typed
        if not flag.startswith("-") or (in_serve_command and flag in ENGINE_FLAGS):
            continue
        owners = _owners(ctx, flag)
        if ctx.command.name in owners:
            raise InputError(f"{flag} is our flag, not the engine's. Put it outside the serve command.")
        if owners:
            listed = " and ".join(f"`{owner}`" for owner in owners)
            raise InputError(f"{flag} is a flag of {listed}, not of `{ctx.command.name}`. Remove it.")


def _owners(ctx: click.Context, flag: str) -> list[str]:
    root = ctx.find_root()
    if not isinstance(group := root.command, click.Group):
        return []
    commands = {name: group.get_command(root, name) for name in group.list_commands(root)}
    return [name for name, command in commands.items() if command and any(flag in each.opts for each in command.params)]
