"""Finds the serve commands in a script, or in the documents of a manifest or a Compose file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune.readers.launch.command_line import engine_of_image, find_launcher, is_flag
from moe_autotune.readers.launch.compose import compose_containers
from moe_autotune.readers.launch.containers import Container, require_one_program
from moe_autotune.readers.launch.kubernetes import manifest_containers
from moe_autotune.readers.launch.script.shell import Shell
from moe_autotune.readers.launch.serve_command import Site, Usage
from moe_autotune.readers.launch.starts import Findings, Script, Start
from moe_autotune.readers.settings import OURS, find_setting

_PASSED_EXIT = "an exit, for want of an argument or a variable"


@dataclass
class Search:
    folder: Path  # the file's
    pinned: Mapping[str, str]  # the variables that the user gave
    engine: str | None  # as the user named it, for an image whose entry point we do not know
    findings: Findings = field(default_factory=Findings)
    usage: Usage = field(default_factory=Usage)

    def read_script(self, text: str, file_name: str = "-") -> None:
        """As if it were started in its own folder."""
        folder = self.folder.absolute()
        for passes_exits in (False, True):
            self.findings = Findings(unread=[_PASSED_EXIT] if passes_exits else [])
            site = Site(is_ours=True, mounts={str(folder): folder}, inherited=None)
            start = Start(site, [str(folder / file_name)], {}, str(folder))
            self._shell(site, passes_exits=passes_exits).read(Script(text, start))
            if self.findings.commands or not self.usage.lacks_something:
                break
        if "@" in self.usage.names:
            self.findings.unread.append("the script's own arguments")

    def read_containers(self, documents: list[Any], path: Path | None) -> None:
        containers = [
            *manifest_containers(documents, self.pinned, self.usage),
            *compose_containers(documents, path or self.folder / "-", self.pinned, self.usage),
        ]
        for container in containers:
            if not (words := [*self._entry_point(container), *container.arguments]):
                continue
            found_before = len(self.findings.commands)
            start = Start(container, words, container.variables, container.folder, is_open=bool(container.unread))
            self._shell(container, passes_exits=True).start(start)
            if len(self.findings.commands) > found_before:
                self.findings.unread += container.unread

    def _shell(self, site: Site, *, passes_exits: bool) -> Shell:
        return Shell(usage=self.usage, findings=self.findings, pinned=self.pinned, site=site, passes_exits=passes_exits)

    def _entry_point(self, container: Container) -> list[str]:
        if container.entry_point is not None:
            return container.entry_point
        image, arguments = container.image, container.arguments
        if engine := engine_of_image(image) or engine_of_image(image + ":latest"):
            if any(map(is_flag, arguments)) or find_launcher(arguments):
                require_one_program(image, arguments, container.entry_point_key)
            return [engine, "serve"]
        # Arguments that start with a flag or a model go to an entry point that we cannot see.
        flags = [word.partition("=")[0] for word in arguments if is_flag(word)]
        is_bare = any(word.startswith("--") for word in arguments[:2]) and not arguments[0].endswith("sh")
        if not (is_bare and any(map(_is_engines_flag, flags))):
            return []
        if self.engine:
            return [self.engine, "serve"]
        self.findings.unknown_images.append(image or container.names[-1])
        return []


def _is_engines_flag(flag: str) -> bool:
    setting = find_setting(flag)
    return setting is not None and (setting.key == "model" or setting not in OURS)
