"""Whether what a container has at some path is an export: a copy of its folder, or a ConfigMap of its files."""

import os
import posixpath
import re
from pathlib import Path, PurePosixPath

from moe_autotune.core.errors import InputError
from moe_autotune.export.config_map import VOLUME_NAME, ConfigMap
from moe_autotune.export.provenance import Provenance, content_digest, text_digest
from moe_autotune.export.stored import Stored
from moe_autotune.planning.launch import ConfigMapVolume, Launch

_OUR_NAME = re.compile(rf"{VOLUME_NAME}-[0-9a-f]{{12}}")


def holds_export(folder: Path, stored: Stored) -> bool:
    """The server needs no record, so a copy may lack it."""
    try:
        if os.path.realpath(folder) == os.path.realpath(stored.path):
            return True
        if files := _served_files(stored):
            return all(content_digest(folder / name) == digest for name, digest in files.items())
        return Provenance.load(folder) == stored.export and not Stored.load(folder).damage
    except (InputError, ValueError):
        return False


def config_maps_at(folder: str, launch: Launch | None) -> dict[str, ConfigMapVolume]:
    """Those that are mounted at that folder, above it or within it."""
    path, volumes = PurePosixPath(folder), launch.config_maps if launch else {}
    return {at: each for at, each in volumes.items() if path.is_relative_to(at) or path in PurePosixPath(at).parents}


def config_map_fault(folder: str, volumes: dict[str, ConfigMapVolume], stored: Stored) -> str | None:
    """Why those would certainly not give the folder the export's files."""
    files = _served_files(stored)
    ours = ConfigMap(files)
    mounted = {
        posixpath.normpath(f"{at}/{path}"): (each, key)
        for at, each in volumes.items()
        for path, key in each.keys.items()
    }
    for name, digest in files.items():
        volume, key = mounted.get(posixpath.normpath(f"{folder}/{name}"), (None, ""))
        if volume is None:
            return f"No ConfigMap is mounted so that {folder} has {name}. Give the volume `items`, as the patch does."
        if volume.data is not None and _digest(volume.data.get(key, "")) != digest:
            return f"The ConfigMap {volume.name} does not hold this export's {name} under {key}."
        if (
            volume.data is None
            and _OUR_NAME.fullmatch(volume.name)
            and (volume.name, key) != (ours.name, ours.keys[name])
        ):
            return f"{name} comes from {key} of {volume.name}. This export has it as {ours.keys[name]} of {ours.name}."
    return None


def config_map_doubt(volumes: dict[str, ConfigMapVolume], stored: Stored) -> str | None:
    if not _served_files(stored):
        return "A ConfigMap can be checked only against the folder that `tune` advised, or an export of one backend."
    names = ", ".join(dict.fromkeys(each.name for each in volumes.values() if each.data is None))
    if not names:
        return None
    if _OUR_NAME.fullmatch(names):
        return f"The manifest does not hold the ConfigMap {names}, so the cluster must have it first."
    return f"The manifest does not hold the ConfigMap {names}, so only the names of its files were checked."


def _served_files(stored: Stored) -> dict[str, str]:
    """With their digests. Empty where the record does not tell which files one server reads."""
    export = stored.export
    is_for_one = export and len({cache.recommended for cache in export.caches}) == 1
    return dict(export.files) if export and is_for_one else {}


def _digest(text: str) -> str | None:
    try:
        return text_digest(text)
    except (ValueError, RecursionError):
        return None
