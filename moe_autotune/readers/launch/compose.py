"""The containers in a Compose file, as Compose itself reads it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.planning.launch import VisibleGpus
from moe_autotune.readers.files.documents import ASK_COMPOSE, load_yaml
from moe_autotune.readers.files.presets import is_file, local_path
from moe_autotune.readers.launch.compose_text import Filler, split_command
from moe_autotune.readers.launch.containers import (
    Container,
    as_text,
    counted_gpus,
    list_at,
    mapping_at,
    mappings_at,
    text_at,
    unquoted_value,
)
from moe_autotune.readers.launch.docker import listed_gpus
from moe_autotune.readers.launch.marks import plain, unknown
from moe_autotune.readers.launch.serve_command import Usage

_STEMS, _SUFFIXES = ("compose", "docker-compose"), (".yaml", ".yml")
_READ_KEYS = {"image", "entrypoint", "command", "environment", "env_file", "extends", "volumes", "working_dir"}
_READ_KEYS |= {"deploy", "gpus", "privileged", "devices"}


def compose_containers(
    documents: list[Any], path: Path, pinned: Mapping[str, str], usage: Usage
) -> Iterator[Container]:
    files = [each for each in documents if isinstance(each, dict) and isinstance(each.get("services"), dict)]
    if not files:
        return
    if len(documents) > 1:
        raise InputError(f"Compose would merge its YAML documents. {ASK_COMPOSE}")
    folder = path.parent.absolute()
    filler = Filler({"HOME": "~", "PWD": str(folder), **pinned}, usage)
    filler = Filler({**(filler.dotenv(folder / ".env") or {}), **filler.variables}, usage)
    services = mapping_at(files[0], "services")
    overridden = _overridden(path, filler)
    for name in services:
        service = _with_base(mapping_at(services, name), services)
        yield _Project(folder, filler).container(name, service, overridden.get(name, ""))


def _overridden(path: Path, filler: Filler) -> dict[str, str]:
    """By service, the file that Compose merges into this one by itself, if that changes something that we read."""
    if path.stem not in _STEMS:
        return {}
    names = [f"{stem}.override{suffix}" for stem in _STEMS for suffix in _SUFFIXES]
    names = filler.variables["COMPOSE_FILE"].split(":") if "COMPOSE_FILE" in filler.variables else names
    found: dict[str, str] = {}
    for other in (local_path(name, path.parent) for name in names):
        if is_file(other) and other != path:
            services = mapping_at(load_yaml(other, may_be_empty=True), "services")
            found |= {name: other.name for name in services if _READ_KEYS & mapping_at(services, name).keys()}
    return found


def _with_base(service: Mapping[str, Any], services: Mapping[str, Any]) -> dict[str, Any]:
    """A service with what it `extends` in the same file, and its `environment` and `env_file` in one form."""
    environment = service.get("environment")
    files = service.get("env_file") or []
    if isinstance(environment, list):
        entries = (as_text(item).partition("=") for item in environment)
        environment = {name: value if equals else None for name, equals, value in entries}
    service = {**service, "environment": environment or {}, "env_file": files if isinstance(files, list) else [files]}
    if not (link := service.get("extends")):
        return service
    link = link if isinstance(link, dict) else {"service": link}
    if "file" in link:
        raise InputError(f"a service extends another file. {ASK_COMPOSE}")
    return _merged(_with_base(mapping_at(services, text_at(link, "service")), services), service)


def _merged(base: Any, own: Any, key: str = "") -> Any:
    if isinstance(base, dict) and isinstance(own, dict):
        return {**base, **{name: _merged(base.get(name), value, name) for name, value in own.items()}}
    is_joined = isinstance(base, list) and isinstance(own, list) and key not in ("command", "entrypoint")
    return [*base, *own] if is_joined else own


@dataclass
class _Project:
    folder: Path
    filler: Filler

    def container(self, name: str, service: dict[str, Any], override: str) -> Container:
        variables, unread = self._env_files(service)
        environment = mapping_at(service, "environment")
        for key, value in environment.items():
            variables.pop(key, None)
            if value is not None:
                variables[key] = self.filler.filled(value)
            elif key in self.filler.variables:
                variables[key] = self.filler.variables[key]
        merging = override and f"Compose merges {override} into the service {name}. {ASK_COMPOSE}"
        listed = service["command"] if isinstance(service.get("command"), list) else []
        return Container(
            names=(name,),
            place=(0, "services", name),
            image=plain(self.filler.filled(service.get("image"))),
            entry_point=self._words(service.get("entrypoint")),
            entry_point_key="entrypoint",
            arguments=self._words(service.get("command")) or [],
            variables=variables,
            inherited=frozenset(key for key, value in environment.items() if value is None),
            folder=self.filler.filled(service.get("working_dir")) or unknown(),
            mounts=self._mounts(service),
            gpus=self._gpus(service),
            unread=unread,
            obstacle=merging or unquoted_value(listed, "Compose"),
        )

    def _env_files(self, service: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
        variables: dict[str, str] = {}
        unread = []
        for entry in service["env_file"]:
            options = entry if isinstance(entry, dict) else {"path": entry}
            name = plain(self.filler.filled(options.get("path")))
            found = None if "format" in options else self.filler.dotenv(local_path(name, self.folder), variables)
            if found is None:
                found = {each: unknown(each) for each in variables}
                unread.append(f"env_file {name}")
            variables |= found
        return variables, unread

    def _words(self, command: object) -> list[str] | None:
        if isinstance(command, list):
            return [self.filler.filled(word) for word in command]
        return None if command is None else split_command(self.filler.filled(command))

    def _mounts(self, service: Mapping[str, Any]) -> dict[str, Path]:
        host_paths = {}
        for volume in list_at(service, "volumes"):
            if isinstance(volume, dict):
                source, target = (plain(self.filler.filled(volume.get(key))) for key in ("source", "target"))
                is_bound = volume.get("type") == "bind"
            else:
                source, target, *_ = f"{plain(self.filler.filled(volume))}:".split(":")
                is_bound = source.startswith((".", "/", "~"))
            if target and is_bound:
                host_paths[target] = local_path(source, self.folder)
        return host_paths

    def _gpus(self, service: Mapping[str, Any]) -> VisibleGpus | None:
        requests = mappings_at(mapping_at(service, "deploy", "resources", "reservations"), "devices")
        requests += mappings_at(service, "gpus") if isinstance(service.get("gpus"), list) else []
        if len(requests) != 1 or service.get("privileged") or service.get("devices") or service.get("gpus") == "all":
            return None
        if ids := list_at(requests[0], "device_ids"):
            return listed_gpus(",".join(map(self.filler.filled, ids)), "device_ids")
        return counted_gpus(self.filler.filled(requests[0].get("count")), "the count of devices")
