"""A shipped folder as a Kubernetes ConfigMap and its volume, and whether a manifest mounts the same."""

import posixpath
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from moe_autotune.core.files import read_text
from moe_autotune.core.records import digest
from moe_autotune.core.units import MIB
from moe_autotune.export.provenance import text_digest
from moe_autotune.planning.launch import ConfigMapVolume

MAX_CONFIG_MAP_BYTES = MIB  # Kubernetes' own limit
VOLUME_NAME = "moe-autotune"
MOUNT_PATH = "/moe-autotune"  # where a patch puts the folder in any container
_OUR_NAME = re.compile(rf"{VOLUME_NAME}-[0-9a-f]{{12}}")


@dataclass(frozen=True)
class ConfigMap:
    files: Mapping[str, str]  # as in `Provenance`

    @property
    def name(self) -> str:
        """It follows the content, so a manifest says which results it serves, and new ones restart its pods."""
        return f"{VOLUME_NAME}-{digest(self.files)}"

    @property
    def keys(self) -> dict[str, str]:
        """By the files' paths. A key takes only letters, digits and `-_.`, and a table's name has `=` and `,`."""
        names = {path: re.sub(r"[^A-Za-z0-9.-]+", "_", PurePosixPath(path).name) for path in sorted(self.files)}
        return {path: f"{number}-{name[-200:]}" for number, (path, name) in enumerate(names.items(), 1)}

    @property
    def volume(self) -> dict[str, Any]:
        items = [{"key": key, "path": path} for path, key in self.keys.items()]
        return {"name": VOLUME_NAME, "configMap": {"name": self.name, "items": items}}

    @property
    def mount(self) -> dict[str, Any]:
        return {"name": VOLUME_NAME, "mountPath": MOUNT_PATH, "readOnly": True}

    def data(self, folder: Path) -> dict[str, str]:
        return {key: read_text(folder / path, 16 * MIB) for path, key in self.keys.items()}

    def size_bytes(self, folder: Path) -> int:
        return sum(len(key) + len(text.encode()) for key, text in self.data(folder).items())

    def text(self, folder: Path, namespace: str) -> str:
        usage = yaml.safe_dump({"volumeMounts": [self.mount], "volumes": [self.volume]}, sort_keys=False, width=4096)
        metadata = {"name": self.name, **({"namespace": namespace} if namespace else {})}
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True}
        entries = [f"  {key}: |\n{textwrap.indent(text.strip(), '    ')}\n" for key, text in self.data(folder).items()]
        comment = textwrap.indent(f"For the server's container, and for its pod:\n{usage}", "# ")
        return "".join(["---\n", comment, yaml.safe_dump(head, sort_keys=False), "data:\n", *entries, "---\n"])

    def fault(self, folder: str, volumes: Mapping[str, ConfigMapVolume]) -> str | None:
        """Why those volumes, by where they are mounted, would certainly not give the folder our files."""
        mounted: dict[str, tuple[ConfigMapVolume, str]] = {}
        for mount_path, each in volumes.items():
            mounted |= {posixpath.normpath(f"{mount_path}/{path}"): (each, key) for path, key in each.keys.items()}
        for name, wanted in self.files.items():
            volume, key = mounted.get(posixpath.normpath(f"{folder}/{name}"), (None, ""))
            if volume is None:
                fix = "Give the volume `items`, as the patch does."
                return f"No ConfigMap is mounted so that {folder} has {name}. {fix}"
            if volume.data is not None:
                if not _has_digest(volume.data.get(key, ""), wanted):
                    return f"The ConfigMap {volume.name} does not hold this export's {name} under {key}."
            elif _OUR_NAME.fullmatch(volume.name) and (volume.name, key) != (self.name, self.keys[name]):
                ours = f"{self.keys[name]} of {self.name}"
                return f"{name} comes from {key} of {volume.name}. This export has it as {ours}."
        return None

    def doubt(self, volumes: Mapping[str, ConfigMapVolume]) -> str | None:
        """What `fault` cannot tell."""
        if not self.files:
            return (
                "A ConfigMap can be checked only against the folder that `tune` advised, or an export of one backend."
            )
        names = ", ".join(dict.fromkeys(each.name for each in volumes.values() if each.data is None))
        if not names:
            return None
        if _OUR_NAME.fullmatch(names):
            return f"The manifest does not hold the ConfigMap {names}, so the cluster must have it first."
        return f"The manifest does not hold the ConfigMap {names}, so only the names of its files were checked."


def _has_digest(text: str, wanted: str) -> bool:
    try:
        return text_digest(text) == wanted
    except (ValueError, RecursionError):
        return False
