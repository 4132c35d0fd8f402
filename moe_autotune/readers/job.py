"""A job from its settings, whether they came as flags or from a file."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.errors import InputError
from moe_autotune.files import exists
from moe_autotune.formats import Precision
from moe_autotune.planning.deployment import Deployment
from moe_autotune.planning.engine import Engine
from moe_autotune.planning.engines import DEFAULT_ENGINE, ENGINES
from moe_autotune.planning.job import Job
from moe_autotune.planning.model import Model
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.model import ModelChanges, read_model
from moe_autotune.readers.model_config import SHAPE_FIELDS, resolve_model
from moe_autotune.readers.presets import local_path
from moe_autotune.readers.quantization import DTYPES, online_quantization
from moe_autotune.readers.settings import FIT_LENGTH, MODEL, OWN_SETTINGS
from moe_autotune.readers.user_values import Origin, UserValues, Value, gather
from moe_autotune.readers.values import parse_switch, parse_text, parse_word


def read_job(settings: Mapping[str, Any], base_dir: Path, *, default_engine: str = DEFAULT_ENGINE.name) -> Job:
    """The job that some settings describe. Keys are flags in any spelling, and paths are relative to `base_dir`."""
    user = gather(settings, Origin(base_dir))
    gpu = user.values.get("gpu")
    deployment = _deployment(user, ENGINES[user.get("engine", default_engine)])
    job = Job(
        gpu=read_gpu(gpu.value, gpu.base_dir) if gpu else None,
        model=_as_served(_model(user, base_dir), user),
        deployment=deployment,
        tune_max_num_tokens=user.get("tune_max_num_tokens", DEFAULT_TUNE_MAX_NUM_TOKENS),
        memory_budget_bytes=user.get("memory_budget"),
        backends=user.get("backend", ()),
        deterministic=user.get("deterministic", False),
        ignored=tuple(dict.fromkeys(user.ignored)),
        variables=user.variables,
        serve_words=user.serve_words,
    )
    job.problems()  # a layout that cannot be is bad input, whatever the job is used for
    return job


def _model(user: UserValues, base_dir: Path) -> Model:
    overruled = {setting.key: user.get(setting.key) for setting in MODEL if setting.key in user.values}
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
    # vLLM takes the path in its --config file from the working folder, not from the file's.
    is_beside_file = exists(local_path(name, source.base_dir)) or not exists(local_path(name, base_dir))
    changes = ModelChanges(fields=overruled, config_keys=user.get("hf_overrides", {}), revision=user.get("revision"))
    return read_model(name, source.base_dir if is_beside_file else base_dir, changes)


def _as_served(model: Model, user: UserValues) -> Model:
    """The model after the engine's --dtype and --quantization, which convert an unquantized checkpoint."""
    dtype, method = user.values.get("dtype"), user.values.get("quantization")
    if "precision" in user.values or model.precision.quantized:
        user.ignored += [flag.spelling for flag in (dtype, method) if flag]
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
    for key in engine.flags.idle:
        if idle := user.values.pop(key, None):
            user.ignored.append(idle.spelling)
    known = [field.name for field in fields(engine.deployment)]
    values = {key: user.get(key) for key in known if key in user.values}
    if "ep_size" not in known and (ep_size := user.values.pop("ep_size", None)):
        values["enable_expert_parallel"] = _spans_all_ranks(ep_size, user)
    for switch, keys in engine.flags.implied.items():
        values[switch] = any(map(user.get, keys))
    _refuse_foreign_settings(user, engine)
    values |= _from_variables(user, engine)
    values |= {key: value for key, value in _derived(user).items() if key in known}
    if user.get("optimization_level") == 0 or user.get("disable_flashinfer_autotune"):
        values.setdefault("enable_flashinfer_autotune", False)
    return engine.deployment(**values)


def _from_variables(user: UserValues, engine: Engine) -> dict[str, bool]:
    """The switches that the engine's environment variables set. One that is off overrules one that is on."""
    switches = {}
    for switch, names in engine.flags.variables.items():
        if given := [name for name in names if user.variables.get(name)]:
            switches[switch] = all(parse_switch(user.variables[name], name) for name in given)
            user.ignored = [name for name in user.ignored if name.upper() not in given]
    return switches


def _derived(user: UserValues) -> dict[str, Any]:
    """The fields of a deployment that are not simply a setting's value."""
    values: dict[str, Any] = {"cudagraph_mode": "none"} if user.get("optimization_level") == 0 else {}
    values |= user.get("compilation_config", {})
    if user.get("max_model_len") == FIT_LENGTH:
        values |= {"max_model_len": None, "fits_model_len": True}
    experts = user.get("quantization_config", {}).get("moe")
    if isinstance(experts, Mapping) and experts.get("activation"):
        values["moe_input_quantization"] = parse_word(experts["activation"], "--quantization-config.moe.activation")
    return values


def _refuse_foreign_settings(user: UserValues, engine: Engine) -> None:
    for other in ENGINES.values():
        for setting in OWN_SETTINGS[other.name]:
            given = user.values.get(setting.key)
            if other is engine or given is None or given.value is False:
                continue
            instead = engine.flags.counterparts.get(setting.key, "Remove it")
            raise InputError(
                f"{given.name} is a setting of {other.title}, not of {engine.title}. "
                f"{instead}, or give --engine {other.name}."
            )


def _spans_all_ranks(ep_size: Value, user: UserValues) -> bool:
    """vLLM has no EP size, but one that amounts to on or off can be taken so."""
    ranks = math.prod(user.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "data", "prefill_context"))
    if ep_size.value not in (1, ranks):
        raise InputError(
            f"{ep_size.name} is {ep_size.value}, but in vLLM EP spans all of TP x DP x PCP, which is {ranks}. "
            "Change those, or give --engine sglang."
        )
    return ep_size.value > 1
