"""A serve command as its user wrote it. It may hold secrets, so it stays in memory; `advice.command` prints it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from moe_autotune.core.units import counted
from moe_autotune.server.kernel import Refusal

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


class VisibleGpus(NamedTuple):
    number: int
    source: str  # what limits them
    nodes: int = 1  # over how many such nodes the server's ranks are spread

    def refusal(self, num_gpus: int) -> Refusal | None:
        if (ranks := num_gpus // self.nodes) <= self.number:
            return None
        return Refusal(
            f"It needs {counted(ranks, 'GPU')} on one node, and {self.source} gives it {self.number}.",
            f"Give it {ranks}, or lower the parallel sizes.",
        )


class ConfigMapVolume(NamedTuple):
    name: str
    keys: Mapping[str, str]  # by the paths within the volume; empty where the file does not say
    data: Mapping[str, str] | None  # None if the file does not hold the ConfigMap


class ServeFile(NamedTuple):
    """The script, manifest or Compose file that holds a serve command, and what it was read with."""

    name: str
    path: Path | None  # None for standard input
    text: str
    choice: str
    pinned: Mapping[str, str]
    engine: str | None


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
    config_maps: Mapping[str, ConfigMapVolume] = field(default_factory=dict)  # by those paths too
    gpus: VisibleGpus | None = None  # in a job's, only if they are too few
    file: ServeFile | None = None
    own_flags: tuple[str, ...] = ()  # what we were told of the model and the problem, beside the command
