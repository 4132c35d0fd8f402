"""The containers in Kubernetes manifests. Any kind is read that lists `containers`, as all workloads do."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from moe_autotune.readers.launch.containers import Container, as_text, list_at, mapping_at, mappings_at
from moe_autotune.readers.launch.script.words import UsedVariables, unknown
from moe_autotune.readers.launch.serve_command import Mounts

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_ROLES = {"leaderTemplate": "leader", "workerTemplate": "worker", "headGroupSpec": "head", "workerGroupSpecs": "worker"}

Resource = dict[str, Any]
ConfigMaps = Mapping[str, Mapping[str, str]]


def is_manifest(document: object) -> bool:
    return isinstance(document, dict) and "apiVersion" in document and "kind" in document


def manifest_containers(documents: list[Any], pinned: Mapping[str, str], usage: UsedVariables) -> Iterator[Container]:
    manifests = filter(is_manifest, documents)
    resources = [item for manifest in manifests for item in mappings_at(manifest, "items") or [manifest]]
    config_maps = {_name(each): _data(each) for each in resources if each.get("kind") == "ConfigMap"}
    for resource in resources:
        group = mapping_at(mapping_at(resource, "spec"), "leaderWorkerTemplate")
        injected = {"LWS_GROUP_SIZE": as_text(group.get("size", 1))} if group else {}
        for roles, pod in _pods(resource.get("spec"), ()):
            for container in mappings_at(pod, "containers"):
                variables, unread = _variables(container, config_maps, injected, pinned, usage)
                known = {**variables, **pinned}
                command = [_expanded(word, known, usage) for word in list_at(container, "command")]
                yield Container(
                    names=(_name(resource), *roles, as_text(container.get("name"))),
                    image=as_text(container.get("image")),
                    entry_point=command or None,
                    arguments=[_expanded(word, known, usage) for word in list_at(container, "args")],
                    variables=variables,
                    mounts=_mounts(container, pod, config_maps),
                    unread=unread,
                )


def _pods(node: object, roles: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Resource]]:
    if isinstance(node, list):
        for item in node:
            yield from _pods(item, roles)
    elif isinstance(node, dict) and "containers" in node:
        yield roles, node
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _pods(child, (*roles, _ROLES[key]) if key in _ROLES else roles)


def _variables(
    container: Resource,
    config_maps: ConfigMaps,
    injected: dict[str, str],
    pinned: Mapping[str, str],
    usage: UsedVariables,
) -> tuple[dict[str, str], list[str]]:
    """Its variables, and the sources of others that the file does not hold."""
    variables, unread = dict(injected), []
    for source in mappings_at(container, "envFrom"):
        reference = mapping_at(source, "configMapRef")
        name = as_text(reference.get("name"))
        if reference and name not in config_maps:
            unread.append(f"ConfigMap {name}")
        prefix = as_text(source.get("prefix"))
        variables |= {prefix + key: value for key, value in config_maps.get(name, {}).items()}
    for entry in mappings_at(container, "env"):
        name = as_text(entry.get("name"))
        if origin := mapping_at(entry, "valueFrom"):
            reference = mapping_at(origin, "configMapKeyRef")
            data = config_maps.get(as_text(reference.get("name")), {})
            variables[name] = data.get(as_text(reference.get("key")), unknown(name))
        else:
            variables[name] = _expanded(entry.get("value"), {**variables, **pinned}, usage)
    return variables, unread


def _expanded(word: object, variables: Mapping[str, str], usage: UsedVariables) -> str:
    """As in Kubernetes, `$(NAME)` stays as it is where there is no such variable."""

    def replacement(reference: re.Match[str]) -> str:
        if not (name := reference[1]):
            return "$"
        # For a shell it may be a command, such as $(hostname). In capitals it is a variable that comes from elsewhere.
        value = variables.get(name, unknown(name) if name.isupper() and name.isidentifier() else reference[0])
        usage.names.add(name)
        usage.spend(len(value))
        return value

    return _REFERENCE.sub(replacement, as_text(word))


def _mounts(container: Resource, pod: Resource, config_maps: ConfigMaps) -> Mounts:
    """The files that it gets from the manifest's own ConfigMaps."""
    volumes = {as_text(each.get("name")): mapping_at(each, "configMap") for each in mappings_at(pod, "volumes")}
    texts = {}
    for mount in mappings_at(container, "volumeMounts"):
        volume = volumes.get(as_text(mount.get("name")), {})
        data = config_maps.get(as_text(volume.get("name")), {})
        renamed = {as_text(item.get("key")): as_text(item.get("path")) for item in mappings_at(volume, "items")}
        target = PurePosixPath(as_text(mount.get("mountPath")))
        for key, text in data.items():
            file_name = renamed.get(key, key)
            if "subPath" not in mount:
                texts[str(target / file_name)] = text
            elif mount["subPath"] == file_name:
                texts[str(target)] = text
    return Mounts(texts=texts)


def _name(resource: Resource) -> str:
    return as_text(mapping_at(resource, "metadata").get("name"))


def _data(config_map: Resource) -> dict[str, str]:
    return {key: as_text(value) for key, value in mapping_at(config_map, "data").items()}
