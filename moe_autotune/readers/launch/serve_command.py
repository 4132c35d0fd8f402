"""A command that starts a server, as a file holds it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import is_file
from moe_autotune.readers.launch.marks import is_known

MAX_EXPANDED_CHARACTERS = 2**20


@dataclass(frozen=True)
class Mounts:
    """The files that a command would see and that we have too, by the absolute paths that it would use."""

    texts: Mapping[str, str] = field(default_factory=dict)
    host_paths: Mapping[str, Path] = field(default_factory=dict)  # of files or folders

    def host_path(self, name: str) -> Path | None:
        path = PurePosixPath(posixpath.normpath(name))
        for mounted in sorted(self.host_paths, key=len, reverse=True):
            if path.is_relative_to(mounted) and is_known(name):
                return self.host_paths[mounted] / path.relative_to(mounted)
        return None

    def has(self, name: str) -> bool:
        path = self.host_path(name)
        return posixpath.normpath(name) in self.texts or bool(path and is_file(path))

    def text(self, name: str) -> str | None:
        """With its line endings as they are."""
        if (path := self.host_path(name)) and is_file(path):
            return read_text(path, MAX_YAML_BYTES, keeps_line_ends=True)
        return self.texts.get(posixpath.normpath(name))


@dataclass(frozen=True)
class ServeCommand:
    words: list[str]  # from the engine's program on
    names: tuple[str, ...]  # what picks it out in its file: a line's number, or a workload's and a container's names
    mounts: Mounts
    launch: Launch  # but for its arguments, which are in `words`
    folder: str | None  # where it runs, if we know
    written: frozenset[str]  # as `FoundCommands` had them by then
    literals: frozenset[str]  # what looks like an open value in its words, and is only text
    image: str
    obstacle: str  # why it cannot be read
    place: tuple[str | int, ...]  # of its container: the document's index, and the keys that lead to it


@dataclass
class FoundCommands:
    commands: list[ServeCommand] = field(default_factory=list)
    others: list[list[str]] = field(default_factory=list)  # the commands that start no server, and may change something
    written: set[str] = field(default_factory=set)  # the names of files that those may have changed
    unread: list[str] = field(default_factory=list)  # what may set variables or flags, and is out of our reach
    unknown_images: list[str] = field(default_factory=list)  # those that get an engine's flags, and no command


@dataclass
class Usage:
    """What the expansions of one file have used, over all its functions and inner shells."""

    names: set[str] = field(default_factory=set)
    characters: int = 0
    lacks_something: bool = False  # a variable or an argument, which the file may expect from its caller

    def spend(self, characters: int) -> None:
        self.characters += characters + 10  # an empty word takes time too
        if self.characters > MAX_EXPANDED_CHARACTERS:
            raise InputError(
                f"it expands to over {MAX_EXPANDED_CHARACTERS:,} characters. Give the serve command alone."
            )
