"""The kernel that vLLM runs for a layer, with its padding, or why it refuses the layer."""

import math
from dataclasses import replace

from moe_autotune.core.device import Device, Family
from moe_autotune.core.errors import suggestion
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, LEAST_FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up
from moe_autotune.engines.vllm import experts as classes
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import Experts, LayerFacts, Scheme
from moe_autotune.engines.vllm.priorities import Candidate, candidates
from moe_autotune.server import scratch
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import AUTO, Kernel, Refusal
from moe_autotune.server.model import Model

KERNEL_NAMES = (
    *("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cutedsl"),
    *("deep_gemm", "cutlass", "marlin", "humming"),
)
# vLLM takes these names too. Their rules are not described here.
_UNCHECKED_NAMES = (
    *("batched_triton", "deep_gemm_mega_moe", "flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm"),
    *("flashinfer_b12x", "b12x", "triton_unfused", "hpc", "emulation"),
    *("flashinfer_trtllm_afp8", "flashinfer_cutlass_afp8"),
)
TUNED_BY = {classes.TRITON.cls: "vllm_triton", classes.FLASHINFER_CUTLASS.cls: "flashinfer_cutlass"}
_ONE_SIDED_TOP_K = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)
_WHOLE_BLOCKS = "Add --enable-expert-parallel, or use fewer GPUs for each expert."


def find_kernel(deployment: Deployment, model: Model, problem: Problem, device: Device) -> Kernel | Refusal:
    """What vLLM runs for that shard under the deployment's own --moe-backend."""
    assert isinstance(deployment, VllmDeployment)
    requested = _requested(deployment, model)
    if requested in _UNCHECKED_NAMES or (deployment.sends_tokens and deployment.all2all_backend == "moonep"):
        return _unchecked(requested if requested != AUTO else "moonep", problem, device)
    if requested not in (AUTO, *KERNEL_NAMES):
        hint = suggestion(requested, KERNEL_NAMES)
        return Refusal(f"vLLM has no --moe-backend {requested[:60]} for NVIDIA GPUs.", hint)
    block = _fp8_block(requested, model, problem)
    if isinstance(block, Refusal):
        return block
    layer = _layer(deployment, model, problem, device, block)
    offered = [each for each in candidates(layer, model, deployment) if _answers_to(each, requested)]
    reasons = []
    for candidate in offered:
        asked = replace(layer, scheme=candidate.scheme or layer.scheme)
        if reason := candidate.experts.refusal(asked):
            reasons.append(reason)
        else:
            return _late_refusal(candidate.experts, asked) or _kernel(candidate.experts, asked, block)
    return _no_kernel(requested, layer, reasons)


def _requested(deployment: VllmDeployment, model: Model) -> str:
    """The value of --moe-backend, or `auto` where vLLM pays no attention to it."""
    name = deployment.moe_backend
    if not model.precision.quantized and (deployment.enable_lora or name in ("marlin", "humming")):
        return AUTO
    return name


def _answers_to(candidate: Candidate, requested: str) -> bool:
    return not candidate.on_request if requested == AUTO else candidate.experts.name == requested


def _fp8_block(requested: str, model: Model, problem: Problem) -> int | Refusal | None:
    """The block of scales in use. Where TP cuts the checkpoint's, vLLM refines them for Triton, or else pads."""
    if not problem.format.block_scaled:
        return None
    shard = problem.intermediate_size
    if shard % FP8_BLOCK == 0 or model.checkpoint.method == "online":
        return FP8_BLOCK
    refined = math.gcd(FP8_BLOCK, shard, problem.hidden_size)
    if model.checkpoint.method != "compressed_tensors":
        if refined >= LEAST_FP8_BLOCK and requested in (AUTO, "triton"):
            return refined
        is_whole = model.intermediate_size % FP8_BLOCK == 0 and problem.hidden_size % FP8_BLOCK == 0
        if requested != AUTO and is_whole and not problem.has_bias:
            return FP8_BLOCK
    return Refusal(f"vLLM cannot cut FP8 blocks of {FP8_BLOCK} to fit expert shards of {shard}.", _WHOLE_BLOCKS)


def _layer(deployment: VllmDeployment, model: Model, problem: Problem, device: Device, block: int | None) -> LayerFacts:
    return LayerFacts(
        problem=problem,
        device=device,
        scheme=_scheme(model, block),
        activation=_activation(problem),
        router=model.router,
        all2all=settled_all2all(deployment, model, device),
        is_batched=deployment.is_batched,
        has_dp=deployment.data_parallel_size > 1,
        has_eplb=deployment.enable_eplb,
        is_sequence_parallel=deployment.is_sequence_parallel,
        has_lora=deployment.enable_lora,
        group_size=model.checkpoint.group_size or problem.format.scale_group,
    )


def _scheme(model: Model, block: int | None) -> Scheme:
    precision, checkpoint = model.precision, model.checkpoint
    if not precision.quantized:
        return Scheme.FLOAT
    if precision is Precision.NVFP4:
        return Scheme.NVFP4_WEIGHTS if checkpoint.weights_only else Scheme.NVFP4
    if not precision.facts.is_fp8:
        return Scheme.MXFP4_WEIGHTS if precision is Precision.MXFP4 else Scheme.INT4
    if checkpoint.weights_only:
        return Scheme.FP8_WEIGHTS
    if block:
        return Scheme.FP8_BLOCK if block == FP8_BLOCK else Scheme.FP8_SPLIT_BLOCK
    if model.per_channel:
        return Scheme.FP8_CHANNEL
    return Scheme.FP8_DYNAMIC if checkpoint.dynamic_inputs else Scheme.FP8_STATIC


def _activation(problem: Problem) -> str:
    activation = problem.activation
    if activation.name == "swiglu" and activation.beta:
        # Only gpt-oss stores its gate and up rows interleaved.
        return "swigluoai" if problem.has_bias else "swigluoai_uninterleave"
    return classes.ACTIVATION_NAMES.get(activation.name, activation.name)


def settled_all2all(deployment: VllmDeployment, model: Model, device: Device) -> str | None:
    """How tokens reach other ranks' experts, with `auto` settled as on a single node."""
    if not deployment.sends_tokens:
        return None
    if deployment.all2all_backend in ("naive", "pplx"):
        return classes.ALL_GATHER
    if deployment.all2all_backend != AUTO:
        return deployment.all2all_backend
    checkpoint = model.checkpoint
    is_plain_nvfp4 = model.precision is Precision.NVFP4 and not checkpoint.is_mixed
    is_listed = is_plain_nvfp4 or model.precision is Precision.FP8_BLOCK or not model.precision.quantized
    takes_one_sided = (
        device.family is Family.BLACKWELL
        and is_listed
        and checkpoint.method != "compressed_tensors"
        and model.top_k in _ONE_SIDED_TOP_K
        and deployment.moe_backend == AUTO
        and not deployment.enable_lora
    )
    return classes.ONE_SIDED if takes_one_sided else classes.ALL_GATHER


def _multiples(name: str, layer: LayerFacts) -> tuple[int, int]:
    """What a kernel rounds the hidden size and the shard's intermediate size up to."""
    problem = layer.problem
    is_flashinfer = name.startswith("flashinfer")
    if problem.precision is Precision.MXFP4:
        if name in ("marlin", "flashinfer_trtllm"):
            return 256, 128
        return (1, 64) if name in ("triton", "humming") else (128, 128)
    if layer.scheme is Scheme.FLOAT:
        return 1, {"flashinfer_trtllm": 128, "flashinfer_cutedsl": 32}.get(name, 1)
    if problem.format.block_scaled:
        return 1, 1 if layer.scheme is Scheme.FP8_SPLIT_BLOCK else FP8_BLOCK
    if name == "marlin":
        return 1, 64
    if problem.format.is_fp8 and is_flashinfer:
        return 1, 16 if problem.gated else 128
    if problem.precision is Precision.NVFP4 and name != "humming":
        pads_hidden = name in ("flashinfer_trtllm", "flashinfer_cutedsl")
        return 256 if pads_hidden else 1, 64 if problem.gated else 128
    return 1, 1


def _kernel(experts: Experts, layer: LayerFacts, block: int | None) -> Kernel:
    hidden_multiple, intermediate_multiple = _multiples(experts.name, layer)
    return Kernel(
        name=experts.name,
        experts_class=experts.cls,
        problem=layer.problem,
        device=layer.device,
        hidden_size=round_up(layer.problem.hidden_size, hidden_multiple),
        intermediate_size=round_up(layer.problem.intermediate_size, intermediate_multiple),
        scratch=experts.scratch,
        fp8_block=block,
        backend=TUNED_BY.get(experts.cls),
        keeps_workspace=experts.keeps_workspace,
        is_monolithic=experts.routers is not None,
        is_batched=experts.is_batched,
    )


def _unchecked(name: str, problem: Problem, device: Device) -> Kernel:
    return Kernel(
        name=name,
        problem=problem,
        device=device,
        hidden_size=problem.hidden_size,
        intermediate_size=problem.intermediate_size,
        scratch=scratch.two_buffers,
        checked=False,
    )


def _late_refusal(experts: Experts, layer: LayerFacts) -> Refusal | None:
    """What fails only as the weights load, so that vLLM tries no other kernel."""
    problem = layer.problem
    shard = problem.intermediate_size
    if problem.precision is Precision.NVFP4 and shard % problem.format.scale_group:
        return Refusal(f"Expert shards of {shard} cut NVFP4's groups of 16.", _WHOLE_BLOCKS)
    is_cutlass = experts.name in ("cutlass", "flashinfer_cutlass")
    if layer.scheme is Scheme.NVFP4 and is_cutlass and problem.gated and shard % 64:
        return Refusal(
            f"vLLM's {experts.name} kernel cannot pad NVFP4 expert shards of {shard} to a multiple of 64, and fails "
            "once the weights have loaded.",
            _WHOLE_BLOCKS,
        )
    return None


def _no_kernel(requested: str, layer: LayerFacts, reasons: list[str]) -> Refusal:
    if requested == AUTO and layer.scheme is Scheme.FP8_SPLIT_BLOCK:
        return Refusal(
            f"Expert shards of {layer.problem.intermediate_size} split the FP8 blocks. Only vLLM's Triton kernel takes "
            f"those, and it {classes.TRITON.refusal(layer)}.",
            _WHOLE_BLOCKS,
        )
    if requested == AUTO:
        layout = f" with {layer.all2all}" if layer.all2all else ""
        lora = " and LoRA" if layer.has_lora else ""
        return Refusal(f"None of vLLM's MoE kernels runs {layer.scheme.value} on this GPU{layout}{lora}.")
    if layer.scheme is Scheme.INT4 and requested == "flashinfer_trtllm" and not reasons:
        reasons = ["takes int4 only with VLLM_USE_FLASHINFER_MOE_INT4=1, and without zero points"]
    # Of one name's classes, that which came furthest says most.
    specific = [reason for reason in reasons if layer.scheme.value not in reason]
    reason = next(iter(specific or reasons), f"does not take this checkpoint's {layer.scheme.value}")
    cause = f"vLLM refuses --moe-backend {requested}: that kernel {reason}."
    return Refusal(cause, "Remove the flag.", blames_kernel_flag=True)
