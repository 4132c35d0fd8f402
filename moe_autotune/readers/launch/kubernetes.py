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
    unquoted_value,
)
from moe_autotune.readers.launch.marks import unknown
from moe_autotune.readers.launch.serve_command import Mounts, Usage

_REFERENCE = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")
_ROLES = {"leaderTemplate": "leader", "workerTemplate": "worker", "headGroupSpec": "head", "workerGroupSpecs": "worker"}
_GPU_RESOURCE = "nvidia.com/gpu"

Resource = dict[str, Any]
Place = tuple[str | int, ...]


def manifest_containers(documents: list[Any], pinned: Mapping[str, str], usage: Usage) -> Iterator[Container]:
    resources = dict(_resources(documents))
    stores = [each for each in resources.values() if each.get("kind") in ("ConfigMap", "Secret")]
    pods = {place: list(_pods(resource.get("spec"), (*place, "spec"))) for place, resource in resources.items()}
    are_spread = len({_namespace(resources[place]) for place in pods if pods[place]}) > 1
    for place, resource in resources.items():
        workload = _Workload(resource, stores, pinned, usage)
        names = (*[_namespace(resource)] * are_spread, _name(resource))
        for inner, pod in pods[place]:
            roles = [_ROLES[key] for key in map(str, inner) if key in _ROLES]
            for index, container in enumerate(mappings_at(pod, "containers")):
                own_names = (*names, *roles, as_text(container.get("name")))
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
        volumes = self._config_maps(container, pod)
        return Container(
            names=names,
            place=place,
            image=as_text(container.get("image")),
            entry_point=[self._expanded(word, variables) for word in command] or None,
            entry_point_key="command",
            arguments=[self._expanded(word, variables) for word in arguments],
            variables=variables,
            folder=as_text(container.get("workingDir")) or unknown(),
            mounts=Mounts(texts=_texts(volumes)),
            config_maps=volumes,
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
            name, prefix = as_text(mapping_at(source, key).get("name")), as_text(source.get("prefix"))
            if (data := self._data(kind, name)) is not None:
                variables |= {prefix + key: value for key, value in data.items()}
                continue
            unread.append(f"{kind} {name}")
            variables |= {each: unknown(each) for each in variables if each.startswith(prefix)}
        if group := mapping_at(mapping_at(self.resource, "spec"), "leaderWorkerTemplate"):
            variables["LWS_GROUP_SIZE"] = as_text(group.get("size", 1))
        for entry in mappings_at(container, "env"):
            name = as_text(entry.get("name"))
            if origin := mapping_at(entry, "valueFrom"):
                reference = mapping_at(origin, "configMapKeyRef")
                data = self._data("ConfigMap", as_text(reference.get("name"))) or {}
                variables[name] = data.get(as_text(reference.get("key")), unknown(name))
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
        volumes = {as_text(each.get("name")): mapping_at(each, "configMap") for each in mappings_at(pod, "volumes")}
        mounted = {}
        for mount in mappings_at(container, "volumeMounts"):
            if not (volume := volumes.get(as_text(mount.get("name")))):
                continue
            name = as_text(volume.get("name"))
            data = self._data("ConfigMap", name)
            keys = {as_text(item.get("path")): as_text(item.get("key")) for item in mappings_at(volume, "items")}
            keys = keys or {key: key for key in data or ()}
            if part := as_text(mount.get("subPath")):
                below = {posixpath.relpath(f"/{path}", f"/{part}"): key for path, key in keys.items()}
                keys = {path: key for path, key in below.items() if not path.startswith("..")} or {".": part}
            mounted[posixpath.normpath(as_text(mount.get("mountPath")))] = ConfigMapVolume(name, keys, data)
        return mounted


def _texts(volumes: Mapping[str, ConfigMapVolume]) -> dict[str, str]:
    return {
        posixpath.normpath(f"{target}/{path}"): volume.data[key]
        for target, volume in volumes.items()
        for path, key in volume.keys.items()
        if volume.data and key in volume.data
    }


def _gpus(container: Resource) -> VisibleGpus | None:
    """None where it may get all of its node's."""
    if mapping_at(container, "securityContext").get("privileged"):
        return None
    limit = mapping_at(mapping_at(container, "resources"), "limits").get(_GPU_RESOURCE)
    return counted_gpus(as_text(limit), f"the limit on {_GPU_RESOURCE}")


def _name(resource: Resource) -> str:
    return as_text(mapping_at(resource, "metadata").get("name"))


def _namespace(resource: Resource) -> str:
    return as_text(mapping_at(resource, "metadata").get("namespace"))
