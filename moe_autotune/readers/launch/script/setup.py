"""The steps by which a script prepares its shell, spelled so that they also run outside the script."""

import re
from collections.abc import Sequence

from moe_autotune.planning.launch import SETUP_PROGRAMS, Word
from moe_autotune.readers.launch.quoting import respelled
from moe_autotune.readers.launch.script.words import UNKNOWN, UNKNOWN_OUTPUT

Steps = tuple[tuple[str, ...], ...] | None  # None once a step cannot be repeated

_SCRIPTS_OWN = re.compile(r"\$\{?[\d@*#?!]|BASH_SOURCE|FUNCNAME|\$\(\.\.\.\)")
_ARITHMETIC_TARGET = re.compile(r"\b([A-Za-z_]\w*) ?(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)")


def spelled(raw: str, words: Sequence[str]) -> list[Word]:
    """What one word of the script became. It keeps its spelling, unless that needs the script's arguments or name."""
    if len(words) == 1 and not _SCRIPTS_OWN.search(raw):
        return [Word(words[0], raw)]
    is_lost = _SCRIPTS_OWN.search(raw) and any(map(UNKNOWN.search, words))
    return [Word(word) if is_lost or _has_lost_part(word) else respelled(word) for word in words]


def assignment_step(name: str, value: str | list[str] | None) -> list[Word]:
    """For a variable that gets its value in another way than by `NAME=VALUE`."""
    if value is None:
        return [respelled("unset"), respelled(name)]
    if isinstance(value, str):
        return [Word(name) if _has_lost_part(value) else respelled(f"{name}={value}")]
    sources = [item.source if isinstance(item, Word) else respelled(item).source for item in value]
    return [Word(f"{name}=", f"{name}=({' '.join(sources)})" if all(sources) else "")]


def assigned_unseen(words: Sequence[str]) -> list[str]:
    """The variables that the command sets in a way that we do not follow."""
    program, *arguments = words
    if program == "let" or program.startswith("(("):
        return [before or after for before, after in _ARITHMETIC_TARGET.findall(" ".join(words))]
    if program == "printf":
        return arguments[1:2] if arguments[:1] == ["-v"] else []
    return [word for word in arguments if word.isidentifier()] if program in ("mapfile", "readarray") else []


def is_setup(words: Sequence[str]) -> bool:
    """Whether the command changes its shell, and does nothing that should not be done twice."""
    program, *arguments = words
    if program == "eval":  # of a tool's output, as in `eval "$(conda shell.bash hook)"`. We follow any other.
        return any(UNKNOWN_OUTPUT in word for word in arguments)
    if program in ("conda", "mamba", "micromamba"):
        return arguments[:1] == ["activate"]
    return program in (*SETUP_PROGRAMS, ":")  # as in `: ${PORT:=8000}`


def with_step(steps: Steps, words: Sequence[str]) -> Steps:
    return (*steps, tuple(words)) if steps is not None and is_repeatable(words) else None


def is_repeatable(words: Sequence[str]) -> bool:
    return all(word.source for word in words if isinstance(word, Word))


def _has_lost_part(text: str) -> bool:
    """The output of a command, one of the script's arguments, or an array that we do not know."""
    return any(not found[1] or found[2] or found[1].isdigit() for found in UNKNOWN.finditer(text))
