"""A log's arguments as settings, with its model under a name that can be found here."""

import functools
import re
from pathlib import Path
from typing import Any

from moe_autotune.core.files import exists
from moe_autotune.core.values import flag_name
from moe_autotune.readers.files.documents import load_yaml
from moe_autotune.readers.files.presets import list_presets, local_path
from moe_autotune.server.start_log import StartLog

MODEL_KEYS = ("model", "hf_config_path")

_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)(?:/|$)")
_HUB_ID = re.compile(r"(?!models?/)\w[\w.-]*/\w[\w.-]*")


def log_settings(log: StartLog, base_dir: Path) -> dict[str, Any]:
    """Without the model, if that is a folder that is not here. Its name proves nothing of what it holds."""
    settings: dict[str, Any] = {"engine": log.engine, "logged_version": log.version or log.likely_version}
    for key, value in log.settings.items():
        settings[flag_name(key)] = _model_here(str(value), base_dir) if key in MODEL_KEYS else value
    return {key: value for key, value in settings.items() if value is not None}


def is_at_hand(model: str, base_dir: Path) -> bool:
    """Whether it can be read without the hub."""
    return exists(local_path(model, base_dir)) or model.lower() in map(str.lower, _hub_ids())


def _model_here(name: str, base_dir: Path) -> str | None:
    if exists(local_path(name, base_dir)) or _HUB_ID.fullmatch(name):
        return name
    cached = _IN_HUB_CACHE.search(name)
    return f"{cached[1]}/{cached[2]}" if cached else None


@functools.cache
def _hub_ids() -> list[str]:
    return [hub_id for path in list_presets("models").values() for hub_id in load_yaml(path).get("hub_ids", ())]
