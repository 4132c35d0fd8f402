"""A command that starts a server, as a file holds it, and the machine or container where it runs."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.planning.launch import Argument, ConfigMapVolume, Launch, VisibleGpus
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import is_file
from moe_autotune.readers.launch.command_line import SERVE_COMMAND, read_words
from moe_autotune.readers.launch.marks import is_known

MAX_EXPANDED_CHARACTERS = 2**20

# These make the caller's environment, which we take to be empty.
_ENVIRONMENT_SCRIPT = re.compile(r"(^activate|bin/activate|conda\.sh|bashrc|[./_]profile)$")


@dataclass(frozen=True, kw_only=True)
class Site:
    """A machine or a container, and those of its files that we have too."""

    is_ours: bool = False  # whether it is this machine
    mounts: Mapping[str, Path] = field(default_factory=dict)  # our files and folders, by its absolute paths for them
    config_maps: Mapping[str, ConfigMapVolume] = field(default_factory=dict)  # by such paths too
    written: set[str] = field(default_factory=set)  # the names of files that its commands may have changed so far
    inherited: frozenset[str] | None = frozenset()  # as in `Launch`
    gpus: VisibleGpus | None = None
    image: str = ""
    names: tuple[str, ...] = ()  # what picks it out in its file: a line's number, or a workload and a container
    place: tuple[str | int, ...] = ()  # of its container: the document's index, and the keys that lead to it
    obstacle: str = ""  # why a server there cannot be read

    @cached_property
    def config_map_texts(self) -> dict[str, str]:
        """By their paths."""
        return {
            posixpath.normpath(f"{target}/{path}"): volume.data[key]
            for target, volume in self.config_maps.items()
            for path, key in volume.keys.items()
            if volume.data and key in volume.data
        }

    def host_path(self, name: str) -> Path | None:
        """Where its mounts lead."""
        path = PurePosixPath(posixpath.normpath(name))
        for mounted in sorted(self.mounts, key=len, reverse=True):
            if path.is_relative_to(mounted) and is_known(name):
                return self.mounts[mounted] / path.relative_to(mounted)
        return None

    def our_path(self, name: str) -> Path | None:
        return Path(name) if self.is_ours else self.host_path(name)

    def is_written(self, name: str) -> bool:
        return not self.written.isdisjoint(re.findall(r"[\w.+-]+$", name))

    def entered(self, names: Sequence[str], folder: str) -> str | None:
        """Where `cd` leads with those arguments; None unless we see that it is there."""
        name = posixpath.normpath(posixpath.join(folder, *names))
        path = self.our_path(name)
        is_there = len(names) == 1 and is_known(name) and path and os.path.isdir(path)  # noqa: PTH112 (it never raises)
        return name if is_there else None

    def file(self, name: str, folder: str) -> Path | str | None:
        """Our own file, or a ConfigMap's text. None if we lack it, or if a command may have changed it."""
        if self.is_written(name):
            return None
        name = posixpath.join(folder, name)
        path = self.host_path(name)
        return path if path and is_file(path) else self.config_map_texts.get(posixpath.normpath(name))

    def text(self, name: str, folder: str) -> str | None:
        """With its line endings as they are."""
        found = self.file(name, folder)
        return read_text(found, MAX_YAML_BYTES, keeps_line_ends=True) if isinstance(found, Path) else found

    def script(self, name: str, folder: str) -> str | None:
        if _ENVIRONMENT_SCRIPT.search(name):
            return ""
        if text := self.text(name, folder):
            require_unix_lines(text, name)
        return text


@dataclass(frozen=True)
class ServeCommand:
    words: list[str]  # from the engine's program on
    site: Site  # as it is by then
    launch: Launch  # but for its arguments, which are in `words`
    folder: str | None  # where it runs, if we know
    literals: frozenset[str]  # what looks like an open value in its words, and is only text

    def arguments(self) -> tuple[Argument, ...]:
        settings, _ = read_words(self.words, is_pasted=True)
        return settings[SERVE_COMMAND].launch.arguments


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


def require_unix_lines(script: str, name: str) -> None:
    if re.search(r"^[^#\n]*\r$", script, re.MULTILINE) or re.match(r"#!.*\r", script):
        raise InputError(
            f"bash would take the Windows line endings (CRLF) of {name} for parts of its words. "
            "Save it with Unix line endings, as dos2unix does."
        )
