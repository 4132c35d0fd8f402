"""From a log, and the flags beside it, to a job that knows the start that it was read from."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists
from moe_autotune.core.values import flag_name, shown
from moe_autotune.core.variables import CACHE_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.planning.job import Job
from moe_autotune.planning.logged.start import LoggedStart, has_memory
from moe_autotune.readers.files.documents import load_yaml
from moe_autotune.readers.files.presets import list_presets, local_path
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.user_values import Origin, UserValues, Value, gather
from moe_autotune.server.pieces import Bound
from moe_autotune.server.start_log import StartLog

_MODEL_KEYS = ("model", "hf_config_path")
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def log_values(source: Source, origin: Origin) -> UserValues:
    """The logged arguments, with the model under a name that we can find here, or without it."""
    log = source.log
    assert log
    settings: dict[str, Any] = {"engine": log.engine, "logged_version": log.version}
    for key, value in log.settings.items():
        settings[flag_name(key)] = _model_here(str(value), origin.base_dir) if key in _MODEL_KEYS else value
    with _telling_of(source):
        user = gather({key: value for key, value in settings.items() if value is not None}, origin)
    # The plugin's lines show that these variables were set, though not to what.
    switches = {WORKSPACE_VARIABLE: ("workspace_bound", Bound()), CACHE_VARIABLE: ("uses_plugin", True)}
    for name, (key, value) in switches.items():
        if name in log.loaded:
            user.values[key] = Value(value, name, name, origin.base_dir)
    user.ignored += log.unread
    user.log = source, dict(user.values)
    return user


def logged_job(user: UserValues, make_job: Callable[[UserValues], Job]) -> Job:
    assert user.log
    source, logged_values = user.log
    log = source.log
    assert log
    if not {*_MODEL_KEYS, "num_experts"} & user.values.keys():
        raise _model_wanted(source)
    as_logged = _as_logged(user, logged_values, log)
    notes = tuple(_notes(log, user.values.get("model") is logged_values.get("model"), as_logged))
    with _telling_of(source):
        job, logged = make_job(user), make_job(as_logged)
    named = _preset_named(log.gpu_name)
    gpu = named or (None if _is_another_gpu(job.gpu, log) else job.gpu)
    return replace(job, gpu=job.gpu or named, logged=LoggedStart(log=log, job=replace(logged, gpu=gpu), notes=notes))


def _as_logged(user: UserValues, logged_values: dict[str, Value], log: StartLog) -> UserValues:
    """A flag beside the log is a change if the log gives that setting. If it cannot, the flag fills the gap."""
    if not log.has_all_settings:
        return replace(user, values={**user.values, **logged_values}, ignored=[])
    gaps = ["gpu", "container_image", *([] if log.version else ["engine_version"])]
    values = {**{key: user.values[key] for key in gaps if key in user.values}, **logged_values}
    if not _is_at_hand(logged_values.get("model")):
        described = (*_MODEL_KEYS, "num_experts", "top_k", "hidden_size", "intermediate_size", "precision")
        values |= {key: user.values[key] for key in described if key in user.values}
    return UserValues(values=values)


def _is_at_hand(model: Value | None) -> bool:
    return model is not None and (exists(local_path(model.value, model.base_dir)) or model.value in _hub_ids())


def _model_here(name: str, base_dir: Path) -> str | None:
    """A path in a container is not here, but it often has the model's name."""
    if not name or exists(local_path(name, base_dir)):
        return name or None
    if cached := _IN_HUB_CACHE.search(name + "/"):
        return f"{cached[1]}/{cached[2]}"
    folder = PurePosixPath(name).name.lower()
    for hub_id in _hub_ids():
        owner, _, model = hub_id.lower().partition("/")
        is_hub_id = _HUB_ID.fullmatch(name) and not name.lower().startswith(("models/", "model/"))
        if name.lower() == hub_id.lower() or (
            not is_hub_id and folder in (model, f"{owner}--{model}", f"{owner}_{model}")
        ):
            return hub_id
    return name if _HUB_ID.fullmatch(name) else None


@functools.cache
def _hub_ids() -> list[str]:
    return [hub_id for path in list_presets("models").values() for hub_id in load_yaml(path).get("hub_ids", ())]


def _preset_named(name: str | None) -> Device | None:
    try:
        return read_gpu(name, Path()) if name else None
    except InputError:
        return None


def _is_another_gpu(gpu: Device | None, log: StartLog) -> bool:
    """A size that no preset has is that of a part of a GPU, or of one that we lack. The user knows better then."""
    if gpu is None or log.gpu_bytes is None or has_memory(gpu, log.gpu_bytes):
        return False
    return any(has_memory(read_gpu(name, Path()), log.gpu_bytes) for name in list_presets("gpus"))


def _notes(log: StartLog, is_logs_model: bool, as_logged: UserValues) -> Iterator[str]:
    name, found = str(log.settings.get("model")), as_logged.get("model")
    if is_logs_model and found and found.lower() != name.lower() and not _IN_HUB_CACHE.search(name + "/"):
        yield f"Its model is a folder that is not here, taken by its name for {found}. --model overrules that."
    if not log.has_all_settings:
        yield "Its line of arguments is missing or cut. Give any other flags that the server had beside it."


def _model_wanted(source: Source) -> InputError:
    assert source.log
    name = source.log.settings.get("model")
    if name:
        fault = f"In {source.name}, the model is {shown(name)}, which is not here."
    else:
        fault = f"{source.name} does not name its model."
    more = "" if source.log.has_all_settings else " Its line of arguments is missing or cut, so give its flags too."
    fix = f"Add --model with its hub id, a preset or its config.json.{more}"
    return InputError(f"{fault} {fix}{source.log.summary}")


@contextlib.contextmanager
def _telling_of(source: Source) -> Iterator[None]:
    """What stopped the server is worth knowing, even if it cannot be planned."""
    assert source.log
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}{source.log.summary}") from None
