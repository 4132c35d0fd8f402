"""A command that starts a server, as a file holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from moe_autotune.core.files import read_text
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import is_file


@dataclass(frozen=True)
class Mounts:
    """The files that a command would see and that we have too, by the paths that it would use."""

    texts: Mapping[str, str] = field(default_factory=dict)
    host_paths: Mapping[str, Path] = field(default_factory=dict)  # of files or folders

    def host_path(self, name: str) -> Path | None:
        path = PurePosixPath(name)
        for mounted in sorted(self.host_paths, key=len, reverse=True):
            if path.is_relative_to(mounted) and ".." not in path.parts:
                return self.host_paths[mounted] / path.relative_to(mounted)
        return None

    def has(self, name: str) -> bool:
        path = self.host_path(name)
        return name in self.texts or bool(path and is_file(path))

    def text(self, name: str) -> str | None:
        if (path := self.host_path(name)) and is_file(path):
            return read_text(path, MAX_YAML_BYTES)
        return self.texts.get(name)


@dataclass(frozen=True)
class ServeCommand:
    words: list[str]  # from the engine's program on
    names: tuple[str, ...]  # what picks it out in its file: a line's number, or a workload's and a container's names
    mounts: Mounts
    launch: Launch  # but for its arguments, which are in `words`


@dataclass
class FoundCommands:
    commands: list[ServeCommand] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # what may set variables or flags, and is out of our reach
    unknown_images: list[str] = field(default_factory=list)  # those that get an engine's flags, and no command
