"""From words back to what a shell must be given for them."""

import re
import shlex

from moe_autotune.planning.launch import Word

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
WHOLE_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)|\$\{([A-Za-z_]\w*)\}")

# How the reader of scripts writes what it leaves to the shell.
_LIVE = re.compile(r"(\$\{[A-Za-z_]\w*\}|(?<![^=:])~(?=/|$))")


def source_of(word: str) -> str:
    """A plain word has been through a shell already, so only a leading `~/` or a lone `$NAME` is left to expand."""
    if isinstance(word, Word):
        return word.source
    name, value = _name_and_value(word)
    if WHOLE_VARIABLE.fullmatch(value):
        return f'{name}"{value}"'
    if value.startswith("~/"):
        return f"{name}~/{shlex.quote(value[2:])}"
    return name + shlex.quote(value)


def respelled(text: str) -> Word:
    """A word that the reader of scripts has expanded, whose `${NAME}` and `~` the shell must still fill in."""
    name, value = _name_and_value(text)
    parts = []
    for index, part in enumerate(_LIVE.split(value)):
        if index % 2:
            parts.append('"$HOME"' if part == "~" else f'"{part}"')
        elif part:
            parts.append(shlex.quote(part))
    return Word(text, name + ("".join(parts) or "''"))


def _name_and_value(word: str) -> tuple[str, str]:
    """A variable's name must stay outside the quotes."""
    assignment = ASSIGNMENT.fullmatch(word)
    return (f"{assignment[1]}=", assignment[2]) if assignment else ("", word)
