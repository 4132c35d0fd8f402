"""Finds the serve commands in a script, or in the documents of a manifest or a Compose file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune.readers.launch.command_line import engine_of_image, is_flag
from moe_autotune.readers.launch.compose import compose_containers, is_compose_file
from moe_autotune.readers.launch.containers import Container
from moe_autotune.readers.launch.kubernetes import manifest_containers
from moe_autotune.readers.launch.script.shell import Shell
from moe_autotune.readers.launch.script.words import UsedVariables, Value
from moe_autotune.readers.launch.serve_command import FoundCommands, Mounts
from moe_autotune.readers.settings import OURS, find_setting


@dataclass
class Search:
    folder: Path  # the file's
    pinned: Mapping[str, str]  # the variables that the user gave
    engine: str | None  # as the user named it, for an image whose entry point we do not know
    findings: FoundCommands = field(default_factory=FoundCommands)
    usage: UsedVariables = field(default_factory=UsedVariables)

    def read_script(self, text: str) -> None:
        folder = self.folder.absolute()
        mounts = Mounts(host_paths={".": folder, str(folder): folder})
        variables: dict[str, Value] = {"HOME": "~", "PWD": str(Path.cwd())}
        Shell(self.findings, self.usage, self.pinned, mounts, folder=str(folder), variables=variables).read(text)
        if "@" in self.usage.names:
            self.findings.unread.append("the script's own arguments")

    def read_containers(self, documents: list[Any]) -> None:
        containers = list(manifest_containers(documents, self.pinned, self.usage))
        for document in filter(is_compose_file, documents):
            containers += compose_containers(document, self.folder, self.pinned, self.usage)
        for container in containers:
            found_before = len(self.findings.commands)
            shell = Shell(self.findings, self.usage, self.pinned, container.mounts, container.names, steps=None)
            shell.inherited, shell.folders = frozenset(), container.mounts.host_paths
            shell.has_unread_file = bool(container.unread)
            shell.start([*self._entry_point(container), *container.arguments], container.variables)
            if len(self.findings.commands) > found_before:
                self.findings.unread += container.unread

    def _entry_point(self, container: Container) -> list[str]:
        if container.entry_point is not None:
            return container.entry_point
        if engine := engine_of_image(container.image) or engine_of_image(container.image + ":latest"):
            return [engine, "serve"]
        # Arguments that start with a flag or a model go to an entry point that we cannot see.
        first_two = container.arguments[:2]
        flags = [word.partition("=")[0] for word in container.arguments if is_flag(word)]
        is_bare = any(word.startswith("--") for word in first_two) and not first_two[0].endswith("sh")
        if not (is_bare and any(map(_is_engines_flag, flags))):
            return []
        if self.engine:
            return [self.engine, "serve"]
        self.findings.unknown_images.append(container.image or container.names[-1])
        return []


def _is_engines_flag(flag: str) -> bool:
    setting = find_setting(flag)
    return setting is not None and (setting.key == "model" or setting not in OURS)
