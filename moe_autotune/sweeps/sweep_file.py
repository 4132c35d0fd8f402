"""Reads a sweep's YAML file. docs/reference.md describes it."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.backends import backend_choices
from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError, LayoutError
from moe_autotune.core.formats import Precision
from moe_autotune.core.values import key_name, parse_choice, parse_count, parse_text, printable, shown
from moe_autotune.measure.routing import Routing
from moe_autotune.measure.routing_reader import read_routing
from moe_autotune.planning.job import Job
from moe_autotune.readers.files.documents import known_keys, load_yaml
from moe_autotune.readers.files.presets import find_preset
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.command_line import SERVE_COMMAND, read_arguments, read_words, split_line
from moe_autotune.readers.launch.edits import serve_words
from moe_autotune.readers.launch.privacy import HIDDEN, is_read_variable, storable_value, storable_words
from moe_autotune.readers.settings import find_setting
from moe_autotune.readers.user_values import read_variables
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.settings_reader import read_settings

MAX_CASES = 10_000

_AXES = ("models", "layouts", "precisions", "backends", "routings", "tokens")
_JOB_KEYS = ("tune_max_num_tokens", "memory_budget", "max_num_batched_tokens", "engine", "deterministic")
_TUNING_KEYS = ("effort", "time_budget", "trial_timeout", "seed", "deny")


@dataclass(frozen=True)
class Deployed:
    """One model in one layout and precision."""

    model: str
    layout: str
    precision: str
    job: Job | str  # or why this model cannot take this layout


@dataclass(frozen=True, kw_only=True)
class Sweep:
    name: str
    device: str | None
    gpu: Device | None  # what a dry run plans for
    deployed: tuple[Deployed, ...]
    backends: tuple[str, ...]  # empty for all that suit the device and the engine
    routings: tuple[Routing, ...]
    tokens: tuple[int, ...]  # empty for the buckets
    settings: Settings


def read_sweep(source: str) -> Sweep:
    """From a file, or a preset's name."""
    path = find_preset("sweeps", source) or Path(source)
    document = known_keys(load_yaml(path), ("name", "device", "gpu", *_AXES, *_JOB_KEYS, *_TUNING_KEYS), path)
    document = {key: value for key, value in document.items() if value is not None}
    axes = {name: _items(document.get(name, []), name) for name in _AXES}
    if not axes["models"]:
        raise InputError(f"{path} lists no models. Add a line such as `models: [qwen3-30b-a3b]`.")
    if (count := math.prod(len(items) or 1 for items in axes.values())) > MAX_CASES:
        raise InputError(f"{path} makes {count:,} cases, and the limit is {MAX_CASES:,}. Split it into several sweeps.")
    try:
        return _sweep(document, axes, path)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _sweep(document: Mapping[str, Any], axes: Mapping[str, list[Any]], path: Path) -> Sweep:
    base_dir, common = path.parent, {key: document[key] for key in _JOB_KEYS if key in document}
    precisions = dict.fromkeys(parse_choice(item, "A precision", Precision) for item in axes["precisions"])
    deployed = [
        _deploy(model, layout, precision, common, base_dir)
        for model, layout, precision in itertools.product(axes["models"], axes["layouts"] or [{}], precisions or [None])
    ]
    for name, alike in itertools.groupby(sorted((each.model, each.layout, each.precision) for each in deployed)):
        if len(list(alike)) > 1:
            raise InputError(f"two entries are both {', '.join(name)}. Remove one, or give each a `name`.")
    return Sweep(
        name=printable(str(document.get("name", path.stem))),
        device=parse_choice(document["device"], "device", ("cpu", "cuda")) if "device" in document else None,
        gpu=read_gpu(parse_text(document["gpu"], "gpu"), base_dir) if "gpu" in document else None,
        deployed=tuple(deployed),
        backends=tuple(dict.fromkeys(map(_backend, axes["backends"]))),
        routings=tuple(dict.fromkeys(read_routing(item, base_dir) for item in axes["routings"])) or (Routing(),),
        tokens=tuple(sorted({parse_count(item, "tokens") for item in axes["tokens"]})),
        settings=read_settings({key: document[key] for key in _TUNING_KEYS if key in document}, base_dir),
    )


def _backend(item: object) -> str:
    return parse_choice(item, "A backend", backend_choices(item))


def _items(value: object, name: str) -> list[Any]:
    if isinstance(value, str) and name in ("precisions", "backends", "tokens"):
        return re.split(r",\s+" if name == "tokens" else r"[,\s]+", value.strip())  # 32,768 is one number
    return value if isinstance(value, list) else [value]


def _deploy(
    model: object, layout: object, precision: str | None, common: Mapping[str, Any], base_dir: Path
) -> Deployed:
    model_name, model_settings = _named(model, "model")
    layout_name, layout_settings = _named(layout or {}, "server_args")
    chosen = {**model_settings, **({"precision": precision} if precision else {})}
    undivided = read_job(chosen, base_dir)  # a fault here is the file's, whatever the layout
    try:
        job: Job | str = read_job({**common, **chosen, **layout_settings}, base_dir)
    except LayoutError as error:
        job = str(error)
    if isinstance(job, Job) and (unread := [name for name in job.ignored if key_name(name) in layout_settings]):
        raise InputError(f"a layout sets {unread[0]}, which changes nothing here. Correct it or remove it.")
    served = job if isinstance(job, Job) else undivided
    return Deployed(
        model_name or served.model.name, layout_name or _label(layout_settings), served.model.precision, job
    )


def _named(item: object, key: str) -> tuple[str, dict[str, Any]]:
    """An entry's name, if it has one, and its settings. Plain text is the value of `key`."""
    if isinstance(item, str):
        return "", {key: item}
    if not isinstance(item, Mapping):
        raise InputError(f"{shown(item)} is neither text nor a mapping, as each model and layout must be.")
    settings = {key_name(name): value for name, value in item.items()}
    return printable(str(settings.pop("name", ""))), settings


def _label(layout: Mapping[str, Any]) -> str:
    """Its settings in short. Results are stored under it, so it holds no value that we do not read."""
    return printable(" ".join(itertools.starmap(_setting_label, layout.items()))) or "one device"


def _setting_label(name: str, value: Any) -> str:
    setting = find_setting(name)
    if value is True:
        return name
    if name == "server_args":
        return re.sub(r"(?<!\S)-+", "", _storable_line(value))
    if name == "env":
        variables = read_variables(value, name).items()
        return f"env { ({key: each if is_read_variable(key, str(each)) else HIDDEN for key, each in variables}) }"
    return f"{name} {storable_value(setting.key if setting else '', value)}"


def _storable_line(line: object) -> str:
    words = split_line(line, "A layout")
    settings, _ = read_words(words, is_pasted=True)
    if command := settings.get(SERVE_COMMAND):
        storable = list(serve_words(command.launch))
    else:
        storable = [word for argument in read_arguments(words) for word in storable_words(argument)]
    return str(line) if storable == words and "#" not in str(line) else " ".join(storable)
