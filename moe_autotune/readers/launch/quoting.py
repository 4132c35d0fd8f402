"""From words back to what a shell must be given for them."""

import re
import shlex
from collections.abc import Sequence

from moe_autotune.planning.launch import Word
from moe_autotune.readers.launch.marks import MARK, is_known, plain

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
WHOLE_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)|\$\{([A-Za-z_]\w*)\}")

# How the reader of scripts writes what it leaves to the shell.
_LIVE = re.compile(r"(\$\{[A-Za-z_]\w*\}|(?<![^=:])~(?=/|$))")
_SCRIPTS_OWN = re.compile(r"\$\{?[\d@*#?!]|BASH_SOURCE|FUNCNAME")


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


def spelled(raw: str, words: Sequence[str]) -> list[Word]:
    """What one word of the script became. It keeps its spelling, unless that needs the script's arguments or name."""
    if len(words) == 1 and is_known(raw) and not _SCRIPTS_OWN.search(raw):
        return [Word(words[0], raw)]
    return [Word(word) if _SCRIPTS_OWN.search(raw) and not is_known(word) else _by_value(word) for word in words]


def assignment_step(name: str, value: str | list[str] | None) -> list[Word]:
    """For a variable that gets its value in another way than by `NAME=VALUE`."""
    if isinstance(value, list):
        sources = [item.source if isinstance(item, Word) else _by_value(item).source for item in value]
        return [Word(f"{name}=", f"{name}=({' '.join(sources)})" if all(sources) else "")]
    return [respelled("unset"), respelled(name)] if value is None else [_by_value(f"{name}={value}")]


def have_spellings(words: Sequence[str]) -> bool:
    return all(word.source for word in words if isinstance(word, Word))


def _by_value(text: str) -> Word:
    """It has no spelling if it holds a command's output, one of the script's arguments, or an unknown array."""
    is_lost = any(mark[3] or not mark[2].isidentifier() for mark in MARK.finditer(text))
    return Word(text, "" if is_lost else respelled(plain(text)).source)


def _name_and_value(word: str) -> tuple[str, str]:
    """A variable's name must stay outside the quotes."""
    assignment = ASSIGNMENT.fullmatch(word)
    return (f"{assignment[1]}=", assignment[2]) if assignment else ("", word)
