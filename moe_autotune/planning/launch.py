"""A serve command as its user wrote it. It may hold secrets, so it stays in memory; `advice.command` prints it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# What a script runs to prepare its own shell, and so what a pasted command must run too.
SETUP_PROGRAMS = (
    *("cd", "pushd", "popd", "source", ".", "eval", "unset", "ulimit", "umask"),
    *("conda", "mamba", "micromamba", "module"),
)


class Word(str):
    """A word as we read it, which knows how it was written. Plain text stands for a word that needs only quoting."""

    source: str  # what a shell must be given
    is_ours: bool  # whether we added it, so that it is no secret

    def __new__(cls, text: str, source: str = "", *, is_ours: bool = False) -> "Word":
        word = super().__new__(cls, text)
        word.source, word.is_ours = source, is_ours
        return word


class Argument(NamedTuple):
    """One of the engine's flags with its values, or its model."""

    words: tuple[str, ...]
    key: str = ""  # of the setting that it gives; empty if we do not read it


@dataclass(frozen=True, kw_only=True, repr=False)
class Launch:
    program: tuple[str, ...]  # in its plainest form, such as `vllm serve`
    arguments: tuple[Argument, ...]
    prefix: tuple[str, ...] = ()  # all before the arguments: variables, Docker and its like, the program
    setup: tuple[tuple[str, ...], ...] | None = ()  # a script's earlier steps; None if no one line can stand for them
    exported: Mapping[str, str] = field(default_factory=dict)  # by those steps
    variables: Mapping[str, str] = field(default_factory=dict)  # all that it gives the server
    inherited: frozenset[str] | None = None  # which of its shell's variables reach the server too; None for all
    mounts: Mapping[str, Path] | None = None  # by their paths in the container; None if the server has our files
    own_flags: tuple[str, ...] = ()  # what we were told of the model and the problem, beside the command
