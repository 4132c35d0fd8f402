"""The kinds of checkpoint that vLLM treats apart, by their names in its generated rules."""

from moe_autotune.core.formats import Precision
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.rules import decide
from moe_autotune.server.model import Model


def form_of(model: Model) -> str:
    """Of its routed experts."""
    precision, checkpoint = model.precision, model.checkpoint
    is_compressed = checkpoint.method == "compressed_tensors"
    if not precision.quantized:
        return "float"
    if precision is Precision.FP8_BLOCK:
        return "compressed_fp8_block" if is_compressed else "fp8_block"
    if precision is Precision.FP8:
        return _fp8_form(model)
    if precision is Precision.NVFP4:
        if not checkpoint.weights_only:
            return "nvfp4"
        return "compressed_nvfp4_weights" if is_compressed else "nvfp4_weights"
    if precision is Precision.MXFP4:
        if is_compressed and model.family != "kimi_linear":  # vLLM relabels Kimi-K3's as plain MXFP4
            return "compressed_mxfp4_weights" if checkpoint.weights_only else "compressed_mxfp4"
        return _own_method(model) or "mxfp4"
    if checkpoint.method.startswith("awq"):
        return "awq"
    if checkpoint.method.startswith(("gptq", "auto")):
        return "gptq"
    return "int4_zero_points" if checkpoint.has_zero_points else "int4"


def _fp8_form(model: Model) -> str:
    checkpoint = model.checkpoint
    if checkpoint.weights_only:
        return "fp8_weights"
    if model.per_channel:
        return "fp8_channel"
    if checkpoint.dynamic_inputs:
        return "fp8_dynamic"
    return {"compressed_tensors": "compressed_fp8", "modelopt": "modelopt_fp8"}.get(checkpoint.method, "fp8_static")


def _own_method(model: Model) -> str | None:
    return next((family for family in ("gpt_oss", "deepseek_v4") if model.family.startswith(family)), None)


def declaration_of(model: Model) -> str | None:
    """Of the whole checkpoint. None where it is not quantized, or may be read in ways that were not asked about."""
    declared = model.checkpoint.config
    method = model.checkpoint.method
    if not declared or model.sources.get("precision", "").startswith("--"):
        return None
    if own := _own_method(model):
        return own if method in ("fp8", "mxfp4") else None
    if method.startswith("modelopt"):
        kinds = {Precision.NVFP4: "modelopt_fp4", Precision.FP8: "modelopt_fp8"}
        return "modelopt_mixed" if model.checkpoint.is_mixed else kinds.get(model.precision)
    if model.family == "kimi_linear" and model.precision is Precision.MXFP4:
        return None
    return method


def effect_of_quantization_flag(deployment: VllmDeployment, model: Model) -> str:
    """What it does to a quantized checkpoint: same, other (another method loads it) or refused."""
    flag = deployment.quantization
    decisions = deployment.rules.get(f"quantization {declaration_of(model)}")
    if flag is None or flag.lower() == "none" or not decisions:
        return "same"
    return decide(decisions, {"flag": flag})
