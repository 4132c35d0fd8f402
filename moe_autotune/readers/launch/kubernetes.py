"""The containers in Kubernetes manifests. Any kind is read that lists `containers`, as all workloads do."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moe_autotune.planning.launch import ConfigMapVolume, VisibleGpus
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
from moe_autotune.readers.launch.marks import unknown
from moe_autotune.readers.launch.serve_command import Usage

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_ROLES = {"leaderTemplate": "leader", "workerTemplate": "worker", "headGroupSpec": "head", "workerGroupSpecs": "worker"}
_GPU_RESOURCE = "nvidia.com/gpu"

Resource = Mapping[str, Any]
Place = tuple[str | int, ...]


def manifest_containers(documents: list[Any], pinned: Mapping[str, str], usage: Usage) -> Iterator[Container]:
    resources = dict(_resources(documents))
    stores = [each for each in resources.values() if each.get("kind") in ("ConfigMap", "Secret")]
    pods = {place: list(_pods(resource.get("spec"), (*place, "spec"))) for place, resource in resources.items()}
    are_spread = len({_namespace(resources[place]) for place in pods if pods[place]}) > 1
    for place, resource in resources.items():
        workload = _Workload(resource, stores, pinned, usage)
        names = (_namespace(resource), _name(resource)) if are_spread else (_name(resource),)
        for inner, pod in pods[place]:
            roles = [_ROLES[key] for key in map(str, inner) if key in _ROLES]
            for index, container in enumerate(mappings_at(pod, "containers")):
                own_names = (*names, *roles, text_at(container, "name"))
                yield workload.container(container, pod, own_names, (*inner, "containers", index))


def _resources(documents: list[Any]) -> Iterator[tuple[Place, Resource]]:
    for number, document in enumerate(documents):
        if isinstance(document, dict) and "apiVersion" in document and "kind" in document:
            items = mappings_at(document, "items")
            if not items:
                yield (number,), document
            for index, item in enumerate(items):
                yield (number, "items", index), item


def _pods(node: object, place: Place) -> Iterator[tuple[Place, Resource]]:
    if isinstance(node, dict) and "containers" in node:
        yield place, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _pods(child, (*place, key))


@dataclass
class _Workload:
    resource: Resource
    stores: list[Resource]  # the file's ConfigMaps and Secrets
    pinned: Mapping[str, str]
    usage: Usage

    def container(self, container: Resource, pod: Resource, names: tuple[str, ...], place: Place) -> Container:
        variables, unread = self._variables(container)
        command, arguments = list_at(container, "command"), list_at(container, "args")
        values = [entry.get("value") for entry in mappings_at(container, "env")]
        return Container(
            names=names,
            place=place,
            image=text_at(container, "image"),
            entry_point=[self._expanded(word, variables) for word in command] or None,
            entry_point_key="command",
            arguments=[self._expanded(word, variables) for word in arguments],
            variables=variables,
            folder=text_at(container, "workingDir") or unknown(),
            config_maps=self._config_maps(container, pod),
            gpus=None if "NVIDIA_VISIBLE_DEVICES" in variables else _gpus(container),  # it overrules the limit
            unread=unread,
            obstacle=unquoted_value([*command, *arguments, *values], "Kubernetes"),
        )

    def _data(self, kind: str, name: str) -> dict[str, str] | None:
        """Of the ConfigMap or Secret that the workload would get; None if the file does not hold it."""
        own = _namespace(self.resource)
        named = [each for each in self.stores if (each["kind"], _name(each)) == (kind, name)]
        exact = [each for each in named if _namespace(each) == own]
        # What names no namespace goes wherever the file is applied.
        found = exact[-1:] or [each for each in named if not (own and _namespace(each))]
        if len(found) != 1:
            return None
        data = {**mapping_at(found[0], "data"), **mapping_at(found[0], "stringData")}
        return {key: unknown(key) if kind == "Secret" else as_text(value) for key, value in data.items()}

    def _variables(self, container: Resource) -> tuple[dict[str, str], list[str]]:
        """Its variables, and the sources of others that the file does not hold. No Secret's value is read."""
        variables: dict[str, str] = {}
        unread = []
        for source in mappings_at(container, "envFrom"):
            kind, key = ("Secret", "secretRef") if "secretRef" in source else ("ConfigMap", "configMapRef")
            name = text_at(source, key, "name")
            prefix = text_at(source, "prefix")
            if (data := self._data(kind, name)) is not None:
                variables |= {prefix + key: value for key, value in data.items()}
                continue
            unread.append(f"{kind} {name}")
            variables |= {each: unknown(each) for each in variables if each.startswith(prefix)}
        if group := mapping_at(self.resource, "spec", "leaderWorkerTemplate"):
            variables["LWS_GROUP_SIZE"] = as_text(group.get("size", 1))
        for entry in mappings_at(container, "env"):
            name = text_at(entry, "name")
            if origin := mapping_at(entry, "valueFrom"):
                reference = mapping_at(origin, "configMapKeyRef")
                data = self._data("ConfigMap", text_at(reference, "name")) or {}
                variables[name] = data.get(text_at(reference, "key"), unknown(name))
            else:
                variables[name] = self._expanded(entry.get("value"), variables)
        return variables, unread

    def _expanded(self, word: object, variables: Mapping[str, str]) -> str:
        """As in Kubernetes, `$(NAME)` stays as it is where there is no such variable."""

        def replacement(reference: re.Match[str]) -> str:
            if not (name := reference[1]):
                return "$"
            # For a shell it may be a command, such as $(hostname). In capitals it is a variable from elsewhere.
            otherwise = unknown(name) if name.isupper() and name.isidentifier() else reference[0]
            value = self.pinned.get(name, variables.get(name, otherwise))
            self.usage.names.add(name)
            self.usage.spend(len(value))
            return value

        return _REFERENCE.sub(replacement, as_text(word))

    def _config_maps(self, container: Resource, pod: Resource) -> dict[str, ConfigMapVolume]:
        """By where they are mounted. One with a `subPath` has only the files below that."""
        volumes = {text_at(each, "name"): mapping_at(each, "configMap") for each in mappings_at(pod, "volumes")}
        mounted = {}
        for mount in mappings_at(container, "volumeMounts"):
            if not (volume := volumes.get(text_at(mount, "name"))):
                continue
            name = text_at(volume, "name")
            data = self._data("ConfigMap", name)
            keys = {text_at(item, "path"): text_at(item, "key") for item in mappings_at(volume, "items")}
            keys = keys or {key: key for key in data or ()}
            if part := text_at(mount, "subPath"):
                below = {posixpath.relpath(f"/{path}", f"/{part}"): key for path, key in keys.items()}
                keys = {path: key for path, key in below.items() if not path.startswith("..")} or {".": part}
            mounted[posixpath.normpath(text_at(mount, "mountPath"))] = ConfigMapVolume(name, keys, data)
        return mounted


def _gpus(container: Resource) -> VisibleGpus | None:
    """None where it may get all of its node's."""
    if mapping_at(container, "securityContext").get("privileged"):
        return None
    limit = text_at(container, "resources", "limits", _GPU_RESOURCE)
    return counted_gpus(limit, f"the limit on {_GPU_RESOURCE}")


def _name(resource: Resource) -> str:
    return text_at(resource, "metadata", "name")


def _namespace(resource: Resource) -> str:
    return text_at(resource, "metadata", "namespace")
