"""A shipped folder as a Kubernetes ConfigMap, and the volume that gives its files their names back."""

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

MAX_CONFIG_MAP_BYTES = MIB  # Kubernetes' own limit
VOLUME_NAME = "moe-autotune"
MOUNT_PATH = "/moe-autotune"  # where a patch puts the folder in any container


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
