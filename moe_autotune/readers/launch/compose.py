"""The containers in a Compose file."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import is_file, local_path
from moe_autotune.readers.launch.containers import Container, as_text, list_at, mapping_at
from moe_autotune.readers.launch.script.tokens import closing
from moe_autotune.readers.launch.script.words import Expander, UsedVariables, Value, unknown
from moe_autotune.readers.launch.serve_command import Mounts

_DOLLAR = re.compile(r"\$(\$|\{|[A-Za-z_]\w*)")
_DOTENV_LINE = re.compile(r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:'([^']*)'|"([^"]*)"|(.*))""")


def is_compose_file(document: object) -> bool:
    return isinstance(document, dict) and isinstance(document.get("services"), dict)


def compose_containers(
    document: Any, folder: Path, pinned: Mapping[str, str], usage: UsedVariables
) -> Iterator[Container]:
    variables: dict[str, Value] = {"HOME": "~", "PWD": str(folder.absolute()), **pinned}
    project = _Project(folder, Expander(variables, usage))
    variables |= {**(project.dotenv(".env") or {}), **pinned}
    services = mapping_at(document, "services")
    for name in services:
        yield project.container(name, _with_base(mapping_at(services, name), services))


def _with_base(service: dict[str, Any], services: Mapping[str, Any]) -> dict[str, Any]:
    """A service with what it `extends` in the same file."""
    if not (link := service.get("extends")):
        return service
    link = link if isinstance(link, dict) else {"service": link}
    if "file" in link:
        raise InputError("a service extends another file. Give the output of `docker compose config`.")
    base = _with_base(mapping_at(services, as_text(link.get("service"))), services)
    return {**base, **service, "environment": _environment(base) | _environment(service)}


def _environment(service: Mapping[str, Any]) -> dict[str, Any]:
    """A name without a value has None."""
    if not isinstance(service.get("environment"), list):
        return mapping_at(service, "environment")
    entries = (as_text(item).partition("=") for item in service["environment"])
    return {name: value if equals else None for name, equals, value in entries}


@dataclass
class _Project:
    folder: Path
    expander: Expander  # with the variables that Compose itself fills in

    def container(self, name: str, service: dict[str, Any]) -> Container:
        variables: dict[str, str] = {}
        unread = []
        files = service.get("env_file") or []
        for entry in files if isinstance(files, list) else [files]:
            file_name = self._filled(entry.get("path") if isinstance(entry, dict) else entry)
            found = self.dotenv(file_name)
            variables |= found or {}
            unread += [f"env_file {file_name}"] if found is None else []
        for key, value in _environment(service).items():
            passed_on = str(self.expander.variables.get(key, unknown(key)))
            variables[key] = passed_on if value is None else self._filled(value)
        return Container(
            names=(name,),
            image=self._filled(service.get("image")),
            entry_point=self._words(service.get("entrypoint")),
            arguments=self._words(service.get("command")) or [],
            variables=variables,
            mounts=self._mounts(service),
            unread=unread,
        )

    def dotenv(self, name: str) -> dict[str, str] | None:
        """The variables in a file of `NAME=VALUE` lines; None if it is not there."""
        path = local_path(name, self.folder)
        if not is_file(path):
            return None
        found: dict[str, str] = {}
        inner = _Project(self.folder, Expander(dict(self.expander.variables), self.expander.usage))
        for line in read_text(path, MAX_YAML_BYTES).split("\n"):
            if entry := _DOTENV_LINE.match(line):
                key, literal, quoted, bare = entry.groups()
                value = quoted if bare is None else bare.partition(" #")[0].strip()
                found[key] = inner._filled(value) if literal is None else literal
                inner.expander.variables[key] = found[key]
        return found

    def _words(self, command: object) -> list[str] | None:
        if command is None:
            return None
        if isinstance(command, list):
            return [self._filled(word) for word in command]
        try:
            words = shlex.split(self._filled(command))
        except ValueError:
            raise InputError("a command has a quote that is never closed. Close it.") from None
        return [word.strip() for word in words if word.strip()]  # a backslash before a line's end leaves a space

    def _mounts(self, service: Mapping[str, Any]) -> Mounts:
        host_paths = {}
        for volume in list_at(service, "volumes"):
            if isinstance(volume, dict):
                source, target = self._filled(volume.get("source")), self._filled(volume.get("target"))
            else:
                source, target, *_ = f"{self._filled(volume)}:".split(":")
            if target and source.startswith((".", "/", "~")):
                host_paths[target] = local_path(source, self.folder.absolute())
        return Mounts(host_paths=host_paths)

    def _filled(self, value: object) -> str:
        """With `${NAME:-default}` and the like filled in. `$$` is a dollar sign, for a shell in the container."""
        text, parts, position = as_text(value), [], 0
        while dollar := _DOLLAR.search(text, position):
            parts.append(text[position : dollar.start()])
            position = closing(text, dollar.start() + 1) if dollar[1] == "{" else dollar.end()
            parts.append("$" if dollar[1] == "$" else self.expander.text(text[dollar.start() : position]))
        return "".join(parts) + text[position:]
