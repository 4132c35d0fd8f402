"""The `quantization_config` of each kind of checkpoint, as its tool writes it, and what vLLM makes of one."""

import copy
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

from tests.releases.asking_vllm import machine, tables

_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "max_position_embeddings": 131072,
}


def _compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}, "ignore": []}


def _modelopt(algorithm, **more):
    section = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": [], **more}
    return {"quant_method": "modelopt", "producer": {"name": "modelopt"}, **section}


def _floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy, **more}


def _int4(group, is_symmetric):
    grouping = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return _compressed("pack-quantized", {"type": "int", "num_bits": 4, "symmetric": is_symmetric, **grouping})


def forms(group=128):
    """By the names that `engines.vllm.forms.form_of` gives. `group` is that of int4 scales."""
    fp8, block = {"quant_method": "fp8", "activation_scheme": "dynamic"}, {"weight_block_size": [128, 128]}
    nvfp4, mxfp4 = _floats(4, "tensor_group", group_size=16), _floats(4, "group", group_size=32)
    return {
        "float": None,
        "fp8_static": fp8 | {"activation_scheme": "static"},
        "fp8_dynamic": fp8,
        "fp8_block": fp8 | block,
        "modelopt_fp8": _modelopt("FP8"),
        "compressed_fp8": _compressed("float-quantized", _floats(8, "tensor"), _floats(8, "tensor")),
        "fp8_channel": _compressed("float-quantized", _floats(8, "channel"), _floats(8, "token", dynamic=True)),
        "compressed_fp8_block": _compressed(
            "float-quantized",
            _floats(8, "block", block_structure=[128, 128]),
            _floats(8, "group", group_size=128, dynamic=True),
        ),
        "fp8_weights": _compressed("float-quantized", _floats(8, "channel")),
        "nvfp4": _modelopt("NVFP4", group_size=16),
        "nvfp4_weights": _modelopt("W4A16_NVFP4", group_size=16),
        "compressed_nvfp4_weights": _compressed("nvfp4-pack-quantized", nvfp4),
        "gpt_oss": {"quant_method": "mxfp4"},
        "mxfp4": {"quant_method": "mxfp4"},
        "deepseek_v4": fp8 | block | {"scale_fmt": "ue8m0"},
        "compressed_mxfp4": _compressed("mxfp4-pack-quantized", mxfp4, mxfp4 | {"dynamic": True}),
        "compressed_mxfp4_weights": _compressed("mxfp4-pack-quantized", mxfp4),
        "int4": _int4(group, True),
        "int4_zero_points": _int4(group, False),
        "awq": {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"},
        "gptq": {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False},
    }


def declarations():
    """What `--quantization` is held against, by the names that `engines.vllm.forms.declaration_of` gives."""
    named = {"fp8": "fp8_block", "compressed_tensors": "fp8_channel", "modelopt_fp4": "nvfp4"}
    named |= {name: name for name in ("modelopt_fp8", "gpt_oss", "mxfp4", "deepseek_v4", "awq", "gptq")}
    mixed = _modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "FP8"}})
    return {name: forms()[form] for name, form in named.items()} | {"modelopt_mixed": mixed}


def model_type(form):
    return form if form in ("gpt_oss", "deepseek_v4") else _MODEL["model_type"]


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(json.dumps(_MODEL))
    return folder


def server_config(**arguments):
    """The `VllmConfig` that `vllm serve` would make of those arguments, for an unquantized MoE model."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext

    folder = _folder().name
    in_this_process = mock.patch.object(registry, "_run_in_subprocess", lambda function: function())
    with in_this_process, mock.patch.dict("os.environ", VLLM_CACHE_ROOT=folder):
        given = EngineArgs(**{"model": folder, "skip_tokenizer_init": True, **arguments})
        return given.create_engine_config(UsageContext.OPENAI_API_SERVER)


@functools.cache
def _model_config():
    return server_config().model_config


def settled_method(name, declared, flag=None):
    """The method with which vLLM loads that checkpoint under `--quantization FLAG`. It raises if they contradict."""
    model = copy.copy(_model_config())
    model.hf_config = copy.copy(model.hf_config)
    model.hf_config.model_type, model.hf_config.quantization_config = model_type(name), copy.deepcopy(declared)
    model.model_arch_config = copy.copy(model.model_arch_config)
    model.model_arch_config.quantization_config = model.hf_config.quantization_config
    model.quantization, model.allow_deprecated_quantization = flag, True
    model._verify_quantization()
    return model.quantization


def _method_or_none(name, declared, flag):
    try:
        return settled_method(name, declared, flag)
    except ValueError:
        return None


def ask():
    """For each declaration, whether a value of `--quantization` is refused, changes nothing, or loads it otherwise."""
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    machine.use_gpu(90)
    facts, flags = {}, sorted(QUANTIZATION_METHODS)
    for name, declared in declarations().items():
        if usual := _method_or_none(name, declared, None):
            outcomes = {None: "refused", usual: "same"}
            answered = [
                ({"flag": flag.replace("-", "_")}, outcomes.get(_method_or_none(name, declared, flag), "other"))
                for flag in flags
            ]
            facts[f"quantization {name}"] = tables.Table(answered).decisions(rarest_first=True)
    return facts
