"""The order in which vLLM tries its experts classes for each precision (its `fused_moe/oracle/`)."""

from typing import NamedTuple

from moe_autotune.core.device import Family
from moe_autotune.core.formats import Precision
from moe_autotune.engines.vllm import experts as classes
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import Experts, LayerFacts, Scheme
from moe_autotune.server.families import deep_gemm_costs_accuracy
from moe_autotune.server.model import Model


class Candidate(NamedTuple):
    experts: Experts
    scheme: Scheme | None = None  # where the kernel, and not the checkpoint, decides the form of the input
    on_request: bool = False  # whether only --moe-backend picks it


def candidates(layer: LayerFacts, model: Model, deployment: VllmDeployment) -> list[Candidate]:
    """The first that accepts the layer wins."""
    if not model.precision.quantized:
        return _plain(_unquantized(layer))
    if model.precision.facts.is_fp8:
        return _fp8(layer, model, deployment)
    if model.precision is Precision.NVFP4:
        return _plain(_nvfp4(layer))
    if model.precision is Precision.MXFP4:
        return _mxfp4(layer, model, deployment)
    return _plain(_int4(layer, model, deployment))


def _plain(order: list[Experts]) -> list[Candidate]:
    return [Candidate(experts) for experts in order]


def _to_back(order: list[Experts], name: str) -> list[Experts]:
    return sorted(order, key=lambda experts: experts.name == name)


def _to_front(order: list[Experts], name: str) -> list[Experts]:
    return sorted(order, key=lambda experts: experts.name != name)


def _dequantizing(layer: LayerFacts, *after_marlin: Experts) -> list[Experts]:
    """Marlin and Humming. Humming goes first on Hopper."""
    humming = [classes.HUMMING_GROUPED, classes.HUMMING_INDEXED]
    others = [classes.MARLIN, *after_marlin]
    return humming + others if layer.device.family is Family.HOPPER else others + humming


def _unquantized(layer: LayerFacts) -> list[Experts]:
    if layer.has_lora:
        return [classes.TRTLLM_BF16_LORA, classes.TRITON]
    order = [classes.CUTEDSL_HOPPER, classes.TRTLLM_BF16_MONOLITHIC, classes.TRTLLM_BF16]
    order += [classes.FLASHINFER_CUTLASS, classes.TRITON, classes.TRITON_BATCHED]
    if layer.device.family is Family.HOPPER or layer.has_dp or layer.activation == "swigluoai":
        return _to_back(order, "flashinfer_cutlass")
    return order


def _fp8(layer: LayerFacts, model: Model, deployment: VllmDeployment) -> list[Candidate]:
    order = [classes.TRTLLM_FP8_MONOLITHIC, classes.TRTLLM_FP8, classes.FLASHINFER_CUTLASS]
    order += [classes.DEEP_GEMM, classes.CUTLASS_FP8, classes.TRITON, *_dequantizing(layer)]
    if layer.device.family is Family.HOPPER and layer.scheme is Scheme.FP8_BLOCK:
        order = _to_front(order, "flashinfer_cutlass" if layer.problem.ep_size > 1 else "triton")
    order += [classes.DEEP_GEMM_BATCHED, classes.CUTLASS_FP8_BATCHED, classes.TRITON_BATCHED]
    if model.checkpoint.method != "compressed_tensors" and not model.per_channel:
        order = [experts for experts in order if experts.name != "cutlass"]

    wants_deep_gemm = deployment.use_deep_gemm
    if wants_deep_gemm:
        return [Candidate(experts, on_request=experts.name != "deep_gemm") for experts in order]
    skips_deep_gemm = wants_deep_gemm is False or deep_gemm_costs_accuracy(model, layer.device)
    return [Candidate(experts, on_request=skips_deep_gemm and experts.name == "deep_gemm") for experts in order]


def _nvfp4(layer: LayerFacts) -> list[Experts]:
    order = [classes.TRTLLM_NVFP4_MONOLITHIC, classes.TRTLLM_NVFP4, classes.CUTEDSL_NVFP4, classes.CUTEDSL_BATCHED]
    return [*order, classes.FLASHINFER_CUTLASS, classes.CUTLASS_NVFP4, *_dequantizing(layer)]


def _mxfp4(layer: LayerFacts, model: Model, deployment: VllmDeployment) -> list[Candidate]:
    if model.checkpoint.method == "compressed_tensors" and model.family != "kimi_linear":
        return [Candidate(classes.CUTLASS_MXFP4, Scheme.MXFP4), Candidate(classes.MARLIN)]
    trtllm = [classes.TRTLLM_MXFP4_MONOLITHIC, classes.TRTLLM_MXFP4]
    if layer.has_lora and deployment.moe_backend == "flashinfer_trtllm":
        trtllm = [classes.TRTLLM_MXFP4_LORA]
    openai = [classes.OPENAI_MONOLITHIC, classes.OPENAI]
    deep_gemm = Candidate(classes.DEEP_GEMM_FP4, Scheme.MXFP4_FP8)
    mxfp8_trtllm = [
        Candidate(classes.TRTLLM_MXFP4_MONOLITHIC, Scheme.MXFP4_MXFP8),
        Candidate(classes.TRTLLM_MXFP4_MXFP8, Scheme.MXFP4_MXFP8),
    ]
    mxfp8_cutlass = Candidate(classes.FLASHINFER_CUTLASS, Scheme.MXFP4_MXFP8)
    dequantizing = _dequantizing(layer, classes.MARLIN_BATCHED)
    if model.family != "gpt_oss":
        by_default = [*mxfp8_trtllm, deep_gemm, *_plain(dequantizing)]
        if deployment.moe_backend == "flashinfer_trtllm":  # by name, the 16-bit input comes first
            by_default = _plain(trtllm) + by_default
        others = [*_plain([*openai, classes.FLASHINFER_CUTLASS]), mxfp8_cutlass]
        return by_default + [each._replace(on_request=True) for each in others]

    order = [*trtllm, *openai, classes.FLASHINFER_CUTLASS, *dequantizing]
    if layer.device.family is Family.RTX_BLACKWELL:
        order = [classes.FLASHINFER_CUTLASS, *trtllm, *_dequantizing(layer, classes.MARLIN_BATCHED, *openai)]
    first = [*mxfp8_trtllm, mxfp8_cutlass] if deployment.moe_input_quantization == "mxfp8" else []
    return [*first, *_plain(order), deep_gemm._replace(on_request=True)]


def _int4(layer: LayerFacts, model: Model, deployment: VllmDeployment) -> list[Experts]:
    checkpoint = model.checkpoint
    is_packed_by_tool = checkpoint.method.startswith(("awq", "gptq"))  # these may have biases
    takes_trtllm = deployment.use_flashinfer_int4 and not checkpoint.has_zero_points and not is_packed_by_tool
    triton = [] if is_packed_by_tool else [classes.TRITON_INT4]
    batched = [] if deployment.moe_backend == "marlin" else [classes.MARLIN_BATCHED]
    return [classes.TRTLLM_INT4] * takes_trtllm + _dequantizing(layer, *batched, *triton)
