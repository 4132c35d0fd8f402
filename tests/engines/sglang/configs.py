"""Our presets as checkpoints' folders, which SGLang and `plan` both read.

A model is named `PRESET` or `PRESET:KIND`, where the kind replaces the preset's own quantization.
"""

import json

import yaml

from tests.rehearsal.hub import PRESETS, engine_config

_ROUTERS = ["*.mlp.gate", "*.router*", "*vis*"]
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
_FP8_CHANNELS = {
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False},
    "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True},
}
KINDS = {  # by the method and the precision that `plan` reads from each
    "bf16": None,
    "fp8/fp8_block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "mxfp4/mxfp4": {"quant_method": "mxfp4"},
    "awq/int4": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq/int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "modelopt/fp8": {"quant_algo": "FP8", "ignore": _ROUTERS},
    "modelopt/nvfp4": {"quant_algo": "NVFP4", "ignore": _ROUTERS},
    "compressed_tensors/fp8": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], **_FP8_CHANNELS}},
        "ignore": ["lm_head"],
    },
    "compressed_tensors/int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
}
# A preset is flat, where a multimodal checkpoint keeps its language model under `text_config`.
_OUTER_TYPES = {
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl_moe",
    "Gemma4ForConditionalGeneration": "gemma4",
    "KimiK25ForConditionalGeneration": "kimi_k25",
    "Llama4ForConditionalGeneration": "llama4",
}
_OUTER_KEYS = ("architectures", "vision_config", "quantization_config")
_QWEN_TOWER = {"hidden_size": 1152, "depth": 27, "intermediate_size": 4304, "spatial_merge_size": 2}
_GLM_4 = {"model_type": "glm4_moe", "n_routed_experts": 128, "n_shared_experts": 1, "first_k_dense_replace": 1}
_NO_DEEPSTACK = {"out_hidden_size": 2048, "deepstack_visual_indexes": []}
# As changes to a preset: families that have none, and keys that a preset leaves out and whose defaults are not its own.
_RELATIVES = {
    "gemma-4-26b-a4b": ("gemma-4-26b-a4b", {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}),
    "qwen3.5-35b-a3b": ("qwen3.5-35b-a3b", {"vision_config": {**_QWEN_TOWER, **_NO_DEEPSTACK}}),
    "deepseek-v3.2-as-v3": ("deepseek-v3.2", {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}),
    "glm-4-moe": ("qwen3-30b-a3b", {"architectures": ["Glm4MoeForCausalLM"], "intermediate_size": 10240, **_GLM_4}),
    "qwen3-next": (
        "qwen3.5-35b-a3b",
        {
            "architectures": ["Qwen3NextForCausalLM"],
            "model_type": "qwen3_next",
            "vision_config": None,
            "rope_parameters": {"partial_rotary_factor": 0.25, "rope_type": "default", "rope_theta": 1e7},
        },
    ),
    "qwen3-vl": (
        "qwen3-30b-a3b",
        {
            "architectures": ["Qwen3VLMoeForConditionalGeneration"],
            "model_type": "qwen3_vl_moe_text",
            "vision_config": {**_QWEN_TOWER, "out_hidden_size": 2048, "deepstack_visual_indexes": [8, 16, 24]},
        },
    ),
}


def checkpoint_config(model):
    name, _, kind = model.partition(":")
    name, changes = _RELATIVES.get(name, (name, {}))
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text()) | changes | {"hub_ids": None}
    if "index_head_dim" in preset:
        preset.setdefault("index_topk", 2048)
    if kind:
        preset["quantization_config"] = KINDS[kind]
    config = engine_config({key: value for key, value in preset.items() if value is not None})
    if not (outer_type := _OUTER_TYPES.get(config["architectures"][0])):
        return config
    outer = {key: config.pop(key) for key in _OUTER_KEYS if key in config}
    return {**outer, "model_type": outer_type, "dtype": config["dtype"], "text_config": config}


def write_checkpoint(model, parent):
    """Its folder, which holds only the config."""
    folder = parent / model.replace(":", "-").replace("/", "-")
    if not folder.exists():
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(checkpoint_config(model)))
    return folder
