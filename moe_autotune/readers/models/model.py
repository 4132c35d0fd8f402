"""A model as users name it: a preset, a config file, its folder or a hub id."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.files import exists, read_text
from moe_autotune.core.values import shown
from moe_autotune.readers.files.documents import load_json, load_yaml
from moe_autotune.readers.files.presets import find_preset, list_presets, local_path
from moe_autotune.readers.models.config import resolve_model
from moe_autotune.readers.models.hub import CONFIG_FILE, QUANTIZATION_FILE, fetch_configs
from moe_autotune.server.model import Model

_CONFIG_FILES = (CONFIG_FILE, "params.json")  # the second is Mistral's own format
_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/?")


@dataclass(frozen=True)
class _Files:
    name: str
    config: Path
    quantization: Path | None = None
    notes: tuple[str, ...] = ()
    checkpoint_bytes: int | None = None
    is_preset: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelChanges:
    """What flags change about a model."""

    fields: Mapping[str, Any] = field(default_factory=dict)  # of `Model`
    config_keys: Mapping[str, Any] = field(default_factory=dict)  # as in vLLM's --hf-overrides
    revision: str | None = None


def read_model(name: str, base_dir: Path, changes: ModelChanges = ModelChanges()) -> Model:
    """A path under `base_dir` comes first, then a preset, then the hub."""
    files = _locate(name, base_dir, changes.revision)
    is_yaml = files.config.suffix.lower() in (".yaml", ".yml")
    config = _overlaid(load_yaml(files.config) if is_yaml else load_json(files.config), changes.config_keys)
    sibling = load_json(files.quantization) if files.quantization and "precision" not in changes.fields else {}
    try:
        model = resolve_model(files.name, config, sibling, changes.fields)
    except InputError as error:
        raise InputError(f"{files.config}: {error}") from None
    # The files' size says nothing of a model that flags have changed.
    checkpoint_bytes = None if changes.fields or changes.config_keys else files.checkpoint_bytes
    return replace(model, checkpoint_bytes=checkpoint_bytes, is_preset=files.is_preset, notes=model.notes + files.notes)


def _locate(name: str, base_dir: Path, revision: str | None) -> _Files:
    path = local_path(name, base_dir)
    preset = find_preset("models", name)
    # An output folder is often named after the preset that was tuned into it.
    if exists(path) and not (preset and path.is_dir() and not exists(path / CONFIG_FILE)):
        return _local_files(path)
    if preset:
        return _Files(preset.stem, preset, is_preset=True)
    match = _HUB_ID.fullmatch(name)
    if match and not name.lower().endswith((".json", ".yaml", ".yml")):
        for preset in list_presets("models").values() if revision is None else ():
            if match[1].lower() in map(str.lower, load_yaml(preset).get("hub_ids", ())):
                return _Files(match[1], preset, is_preset=True)
        return _Files(match[1], *fetch_configs(match[1], revision))
    if os.sep in name or path.suffix.lower() == ".json":
        raise InputError(
            f"There is no model at {shown(str(path))}. Give --model a config.json, its folder, a preset or a hub id."
        )
    hint = suggestion(name, [*list_presets("models"), *list_presets("jobs")])
    raise InputError(f"Unknown model {shown(name)}: it is not a file, a preset or a hub id. {hint}")


def _local_files(path: Path) -> _Files:
    if path.name == QUANTIZATION_FILE:
        path = path.parent
    config = _config_in(path) if path.is_dir() else path
    # Only the folder is resolved: in the hub's cache each file is a link to a blob in another folder.
    folder = config.parent.resolve()
    quantization = folder / QUANTIZATION_FILE
    name = folder.name if config.name in _CONFIG_FILES else config.stem
    if folder.parent.name == "snapshots":
        name = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    # Mistral's releases hold the weights twice, once as `consolidated`.
    shards = [shard for shard in folder.glob("*.safetensors") if not shard.name.startswith("consolidated")]
    checkpoint_bytes = sum(shard.stat().st_size for shard in shards if shard.is_file()) or None
    return _Files(name, config, quantization if exists(quantization) else None, (), checkpoint_bytes)


def _config_in(folder: Path) -> Path:
    if exists(main := folder / "refs" / "main"):  # a model's folder in the hub's cache
        folder = folder / "snapshots" / Path(read_text(main, 1024).strip()).name
    return next(filter(exists, (folder / name for name in _CONFIG_FILES)), folder / CONFIG_FILE)


def _overlaid(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = _overlaid(result[key], value) if nested else value
    return result
