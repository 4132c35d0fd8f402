"""A job from its settings, whether they came as flags or from a file."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.errors import InputError
from moe_autotune.planning.deployment import Deployment
from moe_autotune.planning.job import Job
from moe_autotune.planning.model import Model
from moe_autotune.problem import Precision
from moe_autotune.readers.given import Given, Origin, Value, gather
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.model import ModelChanges, read_model
from moe_autotune.readers.model_config import SHAPE_FIELDS, resolve_model
from moe_autotune.readers.presets import local_path
from moe_autotune.readers.quantization import DTYPES, online_quantization
from moe_autotune.readers.settings import ENGINES, MAX_RANKS, MODEL, SGLANG, VLLM
from moe_autotune.readers.values import SWITCH_WORDS, parse_count, parse_switch, parse_text, shown

# SGLang has these flags of vLLM's too, but there they change neither the shard nor the tokens.
_IDLE_IN_SGLANG = ("enable_eplb", "decode_context_parallel_size", "uses_plugin")


def read_job(settings: Mapping[str, Any], base_dir: Path, *, default_engine: str = "vllm") -> Job:
    """The job that some settings describe. Keys are flags in any spelling, and paths are relative to `base_dir`."""
    given = gather(settings, Origin(base_dir))
    gpu = given.values.get("gpu")
    deployment = _deployment(given, given.get("engine", default_engine))
    job = Job(
        gpu=read_gpu(gpu.value, gpu.base_dir) if gpu else None,
        model=_as_served(_model(given, base_dir), given),
        deployment=deployment,
        tune_max_num_tokens=given.get("tune_max_num_tokens", DEFAULT_TUNE_MAX_NUM_TOKENS),
        memory_budget_bytes=given.get("memory_budget"),
        backends=given.get("backend", ()),
        deterministic=given.get("deterministic", False),
        ignored=tuple(dict.fromkeys(given.ignored)),
    )
    job.problems()  # a layout that cannot be is bad input, whatever the job is used for
    return job


def _model(given: Given, base_dir: Path) -> Model:
    overruled = {setting.key: given.get(setting.key) for setting in MODEL if setting.key in given.values}
    source = given.values.get("hf_config_path") or given.values.get("model")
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
    is_beside_file = local_path(name, source.base_dir).exists() or not local_path(name, base_dir).exists()
    changes = ModelChanges(fields=overruled, config_keys=given.get("hf_overrides", {}), revision=given.get("revision"))
    return read_model(name, source.base_dir if is_beside_file else base_dir, changes)


def _as_served(model: Model, given: Given) -> Model:
    """The model after the engine's --dtype and --quantization, which convert an unquantized checkpoint."""
    dtype, method = given.values.get("dtype"), given.values.get("quantization")
    if "precision" in given.values or model.precision.quantized:
        given.ignored += [flag.name.split(" in ")[0] for flag in (dtype, method) if flag]
        return model
    if method and method.value != "none":
        found = online_quantization(method.value, method.name)
        precision, per_channel, source = found.precision, found.per_channel or model.per_channel, "--quantization"
    elif dtype and dtype.value != "auto":
        precision, per_channel, source = DTYPES[dtype.value], model.per_channel, "--dtype"
    elif model.precision is Precision.FP32:
        note = "Engines serve a float32 checkpoint at 16 bits unless told otherwise: add --precision bf16."
        return replace(model, notes=(*model.notes, note))
    else:
        return model
    sources = {**model.sources, "precision": source}
    return replace(model, precision=precision, per_channel=per_channel, sources=sources, checkpoint_bytes=None)


def _deployment(given: Given, engine: str) -> Deployment:
    kind, (other,) = ENGINES[engine], ENGINES.keys() - {engine}
    for key in _IDLE_IN_SGLANG if engine == "sglang" else ():
        if idle := given.values.pop(key, None):
            given.ignored.append(idle.name.split(" in ")[0])
    for setting in SGLANG if engine == "vllm" else VLLM:
        if foreign := given.values.get(setting.key):
            raise InputError(
                f"{foreign.name} is a setting of {ENGINES[other].title}, not of {kind.title}. "
                f"Remove it, or give --engine {other}."
            )
    values: dict[str, Any] = {}
    if ep := given.values.get("ep"):
        values |= _expert_parallelism(ep, engine)
    if given.get("optimization_level") == 0 or given.get("disable_flashinfer_autotune"):
        values["enable_flashinfer_autotune"] = False
    values |= {field.name: given.get(field.name) for field in fields(kind) if field.name in given.values}
    return kind(**values)


def _expert_parallelism(ep: Value, engine: str) -> dict[str, Any]:
    if engine == "sglang":
        if isinstance(ep.value, bool):
            raise InputError(f"{ep.name} needs a number of ranks in SGLang, as in --ep-size 8.")
        return {"ep_size": parse_count(ep.value, ep.name, most=MAX_RANKS)}
    # Not even 1, which would read as "on" and may mean one rank.
    if str(ep.value).isdigit() or str(ep.value).lower() not in SWITCH_WORDS:
        raise InputError(
            f"{ep.name} is {shown(ep.value)}, but in vLLM it is true or false: EP spans all of TP x DP x PCP. "
            "For SGLang's EP size, give --engine sglang."
        )
    return {"enable_expert_parallel": parse_switch(ep.value, ep.name)}
