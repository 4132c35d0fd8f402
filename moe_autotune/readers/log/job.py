"""From a log, and the flags beside it, to a job that knows the start that it was read from."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.values import shown
from moe_autotune.core.variables import CACHE_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.planning.job import Job
from moe_autotune.planning.logged.start import LoggedStart, has_memory
from moe_autotune.readers.files.presets import list_presets
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.log.settings import MODEL_KEYS, is_at_hand
from moe_autotune.readers.user_values import UserValues, Value
from moe_autotune.server.pieces import Bound
from moe_autotune.server.start_log import StartLog

# The plugin's lines show that these variables were set, though not to what.
_PLUGIN_SETTINGS = {WORKSPACE_VARIABLE: ("workspace_bound", Bound()), CACHE_VARIABLE: ("uses_plugin", True)}
_LAYOUT_ERRORS = ("ZeroDivisionError", "parallel topology")  # of an impossible layout, though they name none of it


def logged_job(user: UserValues, make_job: Callable[[UserValues], Job]) -> Job:
    assert user.log
    source, logged_values = user.log
    log = source.log
    assert log
    if not {*MODEL_KEYS, "num_experts"} & user.values.keys():
        raise _model_wanted(source)
    for name, (key, value) in _PLUGIN_SETTINGS.items():
        if name in log.loaded:
            logged_values[key] = Value(value, name, name, Path())
            user.values.setdefault(key, logged_values[key])
    as_logged = _as_logged(user, logged_values, log)
    notes = tuple(_notes(log, as_logged))
    is_overruled = user.values != as_logged.values
    try:
        job, logged = make_job(user), _possible_job(make_job, as_logged, log)
        if logged:
            job.problems()  # the flags beside the log are then at fault
    except InputError as error:  # what stopped the server is worth knowing, even if it cannot be planned
        raise InputError(f"{error}{log.summary}") from None
    named = _preset_named(log.gpu_name)
    if logged:
        logged = replace(logged, gpu=named or (None if _is_another_gpu(job.gpu, log) else job.gpu))
    start = LoggedStart(log=log, job=logged, is_overruled=is_overruled, notes=notes)
    return replace(job, gpu=job.gpu or named, logged=start)


def _possible_job(make_job: Callable[[UserValues], Job], as_logged: UserValues, log: StartLog) -> Job | None:
    """None if the engine refused the settings too. If it got past them, the model or our rules must be wrong."""
    try:
        job = make_job(as_logged)
        job.problems()
    except InputError as error:
        if log.failure and not log.is_started:
            is_layout = isinstance(error, LayoutError) and any(words in log.failure.line for words in _LAYOUT_ERRORS)
            if is_layout or log.failure.agrees_with(str(error)):
                return None
        raise
    return job


def _as_logged(user: UserValues, logged_values: dict[str, Value], log: StartLog) -> UserValues:
    """A flag beside the log is a change if the log gives that setting. If it cannot, the flag fills the gap."""
    if not log.has_all_settings:
        return replace(user, values={**user.values, **logged_values}, ignored=[])
    gaps = ["gpu", "container_image", *([] if log.version else ["engine_version"])]
    values = {**{key: user.values[key] for key in gaps if key in user.values}, **logged_values}
    model = logged_values.get("model")
    if not (model and is_at_hand(model.value, model.base_dir)):
        described = (*MODEL_KEYS, "num_experts", "top_k", "hidden_size", "intermediate_size", "precision")
        values |= {key: user.values[key] for key in described if key in user.values}
    return UserValues(values=values)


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


def _notes(log: StartLog, as_logged: UserValues) -> Iterator[str]:
    if log.likely_version and "engine_version" not in as_logged.values:
        yield f"It gives no version, but has the arguments of {log.likely_version}. --engine-version overrules that."
    if not log.has_all_settings:
        yield "Its line of arguments is missing or cut. Flags beside it that it lacks count as that server's own."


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
