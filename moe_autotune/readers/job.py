"""A job from its settings, whether they came as flags or from a file."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists
from moe_autotune.core.formats import Precision
from moe_autotune.core.values import flag_name, parse_switch, parse_text
from moe_autotune.core.variables import CACHE_VARIABLE
from moe_autotune.engines.catalog import DEFAULT_ENGINE, ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.job import Job
from moe_autotune.planning.launch import Launch
from moe_autotune.planning.plugins import left_out
from moe_autotune.readers.files.presets import local_path
from moe_autotune.readers.flag_refusals import flag_refusals
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.launch.edits import edited, engine_argument
from moe_autotune.readers.launch.node import GPUS_VARIABLE, on_its_node
from moe_autotune.readers.log.job import logged_job
from moe_autotune.readers.models.config import SHAPE_FIELDS, resolve_model
from moe_autotune.readers.models.model import ModelChanges, read_model
from moe_autotune.readers.models.quantization import DTYPES, online_quantization
from moe_autotune.readers.settings import BOTH_ENGINES, FIT_LENGTH, MODEL, UNREAD_CONTENT
from moe_autotune.readers.user_values import Origin, UserValues, Value, find_release, gather
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.release import Release


def read_job(settings: Mapping[str, Any], base_dir: Path, *, default_engine: str = DEFAULT_ENGINE.name) -> Job:
    """The job that some settings describe. Keys are flags in any spelling, and paths are relative to `base_dir`."""
    user = gather(settings, Origin(base_dir))
    if user.log:
        return logged_job(user, lambda values: _job(values, base_dir, default_engine))
    job = _job(user, base_dir, default_engine)
    job.problems()  # a layout that cannot be is bad input, whatever the job is used for
    return job


def _job(user: UserValues, base_dir: Path, default_engine: str) -> Job:
    gpu = user.values.get("gpu")
    engine = ENGINES[user.get("engine", default_engine)]
    deployment = _deployment(user, engine)
    launch = _launch(user, engine, deployment.release, base_dir)
    if launch and launch.file:
        from moe_autotune.readers.launch.choice import require_no_hidden_flags  # as `user_values` does, only for a file

        require_no_hidden_flags(launch, engine.parser(deployment.release, launch.program))
    launch = launch and on_its_node(launch, engine, deployment, user.ignored)
    return Job(
        gpu=read_gpu(gpu.value, gpu.base_dir) if gpu else None,
        model=_as_served(_model(user, base_dir), user),
        deployment=deployment,
        tune_max_num_tokens=user.get("tune_max_num_tokens", DEFAULT_TUNE_MAX_NUM_TOKENS),
        memory_budget_bytes=user.get("memory_budget"),
        backends=user.get("backend", ()),
        deterministic=user.get("deterministic", False),
        ignored=tuple(name for name in dict.fromkeys(user.ignored) if not (launch and name == GPUS_VARIABLE)),
        variables=user.variables,
        launch=launch,
        flag_refusals=_flag_refusals(user, engine, deployment.release, launch),
        surprises=tuple(user.reading.surprises) if user.reading else (),
        spellings={key: each.spelling for key, each in user.values.items()},
    )


def _model(user: UserValues, base_dir: Path) -> Model:
    overruled = user.among(setting.key for setting in MODEL)
    source = user.values.get("hf_config_path") or user.values.get("model")
    if source is None and not all(field in overruled for field in SHAPE_FIELDS):
        raise InputError(
            "No model is given. Name a preset, a config.json, its folder or a hub id, ahead of the flags. "
            "Or give --num-experts, --top-k, --hidden-size and --intermediate-size."
        )
    if source is None or isinstance(source.value, Mapping):
        config = source.value if source else {}
        return resolve_model(str(config.get("name", "custom")), config, {}, overruled)
    name = parse_text(source.value, source.name)
    changes = ModelChanges(fields=overruled, config_keys=user.get("hf_overrides", {}), revision=user.get("revision"))
    return read_model(name, _model_folder(name, source, base_dir), changes)


def _model_folder(name: str, source: Value, base_dir: Path) -> Path:
    """vLLM takes the path in its --config file from the working folder, not from the file's."""
    is_beside_file = exists(local_path(name, source.base_dir)) or not exists(local_path(name, base_dir))
    return source.base_dir if is_beside_file else base_dir


def _launch(user: UserValues, engine: Engine, release: Release, base_dir: Path) -> Launch | None:
    """The serve command, with the engine's settings and the variables that were given beside it."""
    if (launch := user.launch) is None:
        return None
    filled_in = user.substituted - user.variables.keys()
    assignments = [
        f"{name}={value}"
        for name, value in user.all_variables.items()
        if launch.variables.get(name) != value and name not in filled_in
    ]
    settings = {setting.key for setting in (*BOTH_ENGINES, *engine.flags.settings)} - {"hf_config_path"}
    spelled = partial(engine_argument, engine, engine.parser(release, launch.program))
    arguments = [
        spelled(key, each.value if _is_plain(key, each) else each.as_given)
        for key, each in user.beside_launch.items()
        if key in settings and key not in engine.flags.idle
    ]
    if "ep_size" in user.beside_launch and "ep_size" not in settings:
        arguments.append(spelled("enable_expert_parallel", user.beside_launch["ep_size"].value > 1))
    return replace(edited(launch, assignments, arguments), own_flags=tuple(_own_flags(user, launch, base_dir)))


def _flag_refusals(user: UserValues, engine: Engine, release: Release, launch: Launch | None) -> dict[str, Refusal]:
    """What was given beside the command is read leniently, and takes the place of the command's own words."""
    if not (launch and user.launch and user.reading):
        return {}
    typed = tuple(each for each in user.launch.arguments if each in launch.arguments)
    return flag_refusals(engine, release, replace(launch, arguments=typed), user.reading.config)


def _is_plain(key: str, value: Value) -> bool:
    """A count or a switch, of which we take more spellings than the engines do."""
    return isinstance(value.value, int | float) and key not in UNREAD_CONTENT


def _own_flags(user: UserValues, launch: Launch, base_dir: Path) -> Iterator[str]:
    """What, with the serve command, describes the same problem to another of our commands."""
    for key in (*(setting.key for setting in MODEL), "deterministic"):
        if given := user.values.get(key):
            yield f"{flag_name(key)}={given.as_given}"
    source = user.values.get("hf_config_path") or user.values.get("model")
    if source and isinstance(source.value, str):
        path = local_path(source.value, _model_folder(source.value, source, base_dir))
        named = {argument.words[-1].rpartition("=")[2] for argument in launch.arguments}
        if source.value not in named or (exists(path) and not exists(local_path(source.value, base_dir))):
            yield f"--hf-config-path={path if exists(path) else source.value}"


def _as_served(model: Model, user: UserValues) -> Model:
    """The model after the engine's --dtype and --quantization, which convert an unquantized checkpoint."""
    dtype, method = user.values.get("dtype"), user.values.get("quantization")
    if "precision" in user.values or model.precision.quantized:
        user.ignored += [dtype.spelling] if dtype else []
        return model
    if method and method.value != "none":
        found = online_quantization(method.value, method.name)
        return replace(
            model,
            precision=found.precision,
            per_channel=found.per_channel or model.per_channel,
            checkpoint=found.checkpoint,
            sources={**model.sources, "precision": "--quantization"},
            checkpoint_bytes=None,
        )
    if dtype and dtype.value != "auto":
        return _converted(model, DTYPES[dtype.value], "--dtype")
    if model.precision is Precision.FP32:
        note = "Engines serve a float32 checkpoint in 16 bits, so bf16 is planned. --dtype float32 keeps it."
        return replace(_converted(model, Precision.BF16, "assumed"), notes=(*model.notes, note))
    return model


def _converted(model: Model, precision: Precision, source: str) -> Model:
    if precision is model.precision:
        return model
    return replace(model, precision=precision, sources={**model.sources, "precision": source}, checkpoint_bytes=None)


def _deployment(user: UserValues, engine: Engine) -> Deployment:
    release = find_release(engine, user)
    for key in engine.flags.idle:
        if idle := user.values.pop(key, None):
            user.ignored.append(idle.spelling)
    reason = left_out(engine, release, user.variables, CACHE_VARIABLE)
    if reason and user.values.pop("uses_plugin", None):
        user.ignored.append(f"{CACHE_VARIABLE} ({reason})")
    known = [field.name for field in fields(engine.deployment)]
    values = user.among(known)
    if "ep_size" not in known and (ep_size := user.values.pop("ep_size", None)):
        values["enable_expert_parallel"] = _spans_all_ranks(ep_size, user, engine)
    for switch, keys in engine.flags.implied.items():
        values[switch] = any(map(user.get, keys))
    _refuse_foreign_settings(user, engine)
    values |= _variable_switches(user, engine)
    values |= engine.flags.from_variable_names(user.variables, release)
    values |= engine.flags.derived(user.among(user.values))
    if user.get("max_model_len") == FIT_LENGTH:
        values |= {"max_model_len": None, "fits_model_len": True}
    if user.get("disable_flashinfer_autotune"):
        values.setdefault("enable_flashinfer_autotune", False)
    return engine.deployment(release=release, **values)


def _variable_switches(user: UserValues, engine: Engine) -> dict[str, bool]:
    """The switches that the engine's environment variables set. One that is off overrules one that is on."""
    switches = {}
    for switch, names in engine.flags.variables.items():
        if given := [name for name in names if user.variables.get(name)]:
            switches[switch] = all(parse_switch(user.variables[name], name) for name in given)
            user.ignored = [name for name in user.ignored if name.upper() not in given]
    return switches


def _refuse_foreign_settings(user: UserValues, engine: Engine) -> None:
    for other in ENGINES.values():
        for setting in other.flags.settings:
            given = user.values.get(setting.key)
            if other is engine or given is None or given.value is False:
                continue
            instead = engine.flags.counterparts.get(setting.key, "Remove it")
            raise InputError(
                f"{given.name} is a setting of {other.title}, not of {engine.title}. "
                f"{instead}, or give --engine {other.name}."
            )


def _spans_all_ranks(ep_size: Value, user: UserValues, engine: Engine) -> bool:
    """For an engine that has no EP size: one that amounts to on or off can be taken so."""
    ranks = math.prod(user.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "data", "prefill_context"))
    if ep_size.value not in (1, ranks):
        other = next(each for each in ENGINES.values() if hasattr(each.deployment, "ep_size"))
        raise InputError(
            f"{ep_size.name} is {ep_size.value}, but in {engine.title} EP spans all of TP x DP x PCP, "
            f"which is {ranks}. Change those, or give --engine {other.name}."
        )
    return ep_size.value > 1
