"""The kernel that vLLM runs for a layer, with its padding, or why it refuses the layer."""

import math
from collections.abc import Iterator
from dataclasses import replace

from moe_autotune.backends.flashinfer_cutlass.padding import shape_refusal
from moe_autotune.core.device import Device
from moe_autotune.core.errors import suggestion
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up
from moe_autotune.engines.releases import Facts
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import KERNEL_NAMES, kernel_of_class
from moe_autotune.engines.vllm.forms import effect_of_quantization_flag
from moe_autotune.engines.vllm.layer_facts import INT4_GROUPS, layer_features
from moe_autotune.engines.vllm.rules import Features, decide, refused_aspect
from moe_autotune.server.kernel import AUTO, UNKNOWN, Kernel, Refusal, unchecked_kernel
from moe_autotune.server.model import Model

_FOR_OTHER_GPUS = ("aiter", "flydsl", "rdna", "xpu", "cpu", "zen")
_WHOLE_BLOCKS = "Add --enable-expert-parallel, or use fewer GPUs for each expert."
_REFINED = "Group"  # how the scheme begins where vLLM has repeated FP8 scales onto smaller blocks
# To follow a kernel's name, for each aspect of a layer that its class may refuse.
_OBJECTIONS = {
    "gpu": "does not run {precision} on this GPU",
    "activation": "has no {activation} activation",
    "layout": "does not run in this parallel layout{exchange}",
    "size": "does not take shards of {shard} or a hidden size of {hidden}",
    "router": "does not have this model's router",
    "lora": "does not take LoRA",
    "bias": "does not take biases",
    "dtype": "does not run in {precision}",
    "experts": "does not take {experts:,} experts",
    "invariant": "is not batch invariant",
    "int4_switch": "takes int4 only with VLLM_USE_FLASHINFER_MOE_INT4=1",
    "deep_gemm": "is turned off by VLLM_USE_DEEP_GEMM=0",
}


def find_kernel(deployment: VllmDeployment, model: Model, problem: Problem, device: Device) -> Kernel | Refusal:
    """What vLLM runs for that shard under the deployment's own --moe-backend."""
    rules, requested = deployment.rules, deployment.moe_backend
    if requested not in rules["kernels"] or requested.startswith(_FOR_OTHER_GPUS):
        hint = suggestion(requested, [name for name in KERNEL_NAMES if name in rules["kernels"]])
        return Refusal(f"vLLM has no --moe-backend {requested[:60]} for NVIDIA GPUs.", hint)
    layer = layer_features(deployment, model, problem, device)
    if name := _unchecked_name(deployment, model, layer):
        return unchecked_kernel(name, problem, device)
    # Each exchange was asked about under DP, which moves some classes back. PCP alone does not.
    is_pcp_alone = deployment.sends_tokens and deployment.data_parallel_size == 1 and not deployment.is_batched
    order = _order(rules, {**layer, "layout": "pcp_ep"} if is_pcp_alone else layer)
    if order.startswith("!"):
        return _method_refusal(order[1:], model, problem)
    if requested != AUTO and _cannot_pad_blocks(model, problem, order):
        return _method_refusal("shard", model, problem)
    objections = []
    for experts_class, scheme, refused_later in _candidates(order):
        refusals = rules.get(f"refuses {experts_class}", {}) if scheme != "any" else {}
        if aspect := refused_aspect(refusals, {**layer, "scheme": scheme}):
            objections.append(aspect)
        elif refused_later:
            return _method_refusal(refused_later, model, problem)
        else:
            kernel = _kernel(experts_class, scheme, problem, device)
            if kernel.name == "humming" and layer["mxfp8_input"] == "yes" and problem.precision is Precision.MXFP4:
                return unchecked_kernel(UNKNOWN, problem, device)  # it may refuse that input once it has been picked
            return _late_refusal(kernel, layer) or kernel
    return _no_kernel(layer, problem, order, objections)


def _unchecked_name(deployment: VllmDeployment, model: Model, layer: Features) -> str | None:
    """Where the release was not asked about such a layer, all that can be said of its kernel."""
    rules, form = deployment.rules, layer["form"]
    if layer["kernel"] not in (AUTO, *KERNEL_NAMES):
        return layer["kernel"]
    if layer["layout"] == "moonep":
        return "moonep"
    is_asked = (
        f"tries {form} {AUTO}" in rules
        and layer["layout"] in rules["layouts"]
        and layer["activation"] in rules["activations"]
        and int(layer["group"]) in INT4_GROUPS
        and effect_of_quantization_flag(deployment, model) != "other"
        and not any(form in rules.get(f"variable {name}", ()) for name in deployment.steering_variables)
    )
    return None if is_asked else UNKNOWN


def _order(rules: Facts, layer: Features) -> str:
    """The classes that vLLM tries, as `SCHEME: CLASS CLASS; SCHEME: CLASS`.

    `!ASPECT` after a class, or alone for all of them, is what the quantization method refuses if that class is taken.
    """
    decisions = rules.get(f"tries {layer['form']} {layer['kernel']}", {})
    return decide(rules[decisions] if isinstance(decisions, str) else decisions, layer)


def _candidates(order: str) -> Iterator[tuple[str, str, str]]:
    """Each class, the scheme of weights and input that it is asked about, and any aspect that is refused later."""
    for run in filter(None, order.split("; ")):
        scheme, _, names = run.partition(": ")
        for name in names.split():
            experts_class, _, aspect = name.partition("!")
            yield experts_class, scheme, aspect


def _cannot_pad_blocks(model: Model, problem: Problem, order: str) -> bool:
    """A shard can be padded to whole FP8 blocks only where the whole expert has them."""
    is_padded = problem.format.block_scaled and not order.startswith(_REFINED) and model.checkpoint.method != "online"
    return bool(order) and is_padded and model.intermediate_size % FP8_BLOCK != 0


def _method_refusal(aspect: str, model: Model, problem: Problem) -> Refusal:
    """What the quantization method refuses once it has a class, so that vLLM tries no other."""
    if aspect == "eplb":
        return Refusal("vLLM cannot balance the experts of this checkpoint with this kernel.", "Remove --enable-eplb.")
    group = model.checkpoint.group_size or problem.format.scale_group
    scales = f"FP8 blocks of {FP8_BLOCK}" if problem.format.block_scaled else f"groups of {group} weights"
    return Refusal(f"vLLM cannot cut {scales} to fit expert shards of {problem.intermediate_size}.", _WHOLE_BLOCKS)


def _multiples(name: str, problem: Problem) -> tuple[int, int]:
    """What a kernel rounds the hidden size and the shard's intermediate size up to."""
    if problem.precision is Precision.MXFP4:
        if name in ("marlin", "flashinfer_trtllm"):
            return 256, 128
        return (1, 64) if name in ("triton", "humming") else (128, 128)
    if not problem.precision.quantized:
        return 1, {"flashinfer_trtllm": 128, "flashinfer_cutedsl": 32}.get(name, 1)
    if name == "marlin":
        return 1, 64
    if problem.format.is_fp8 and name.startswith("flashinfer"):
        return 1, 16 if problem.gated else 128
    if problem.precision is Precision.NVFP4 and name != "humming":
        pads_hidden = name in ("flashinfer_trtllm", "flashinfer_cutedsl")
        return 256 if pads_hidden else 1, 64 if problem.gated else 128
    return 1, 1


def _kernel(experts_class: str, scheme: str, problem: Problem, device: Device) -> Kernel:
    kernel = kernel_of_class(experts_class, problem, device)
    if not kernel.checked:
        return replace(kernel, name="emulation" if "Emulation" in experts_class else UNKNOWN)
    block = FP8_BLOCK if problem.format.block_scaled else None
    if block and scheme.startswith(_REFINED):
        block = math.gcd(FP8_BLOCK, problem.intermediate_size, problem.hidden_size)
    hidden_multiple, intermediate_multiple = (1, block) if block else _multiples(kernel.name, problem)
    return replace(
        kernel,
        hidden_size=round_up(problem.hidden_size, hidden_multiple),
        intermediate_size=round_up(problem.intermediate_size, intermediate_multiple),
        fp8_block=block,
    )


def _late_refusal(kernel: Kernel, layer: Features) -> Refusal | None:
    """What fails only as the weights load, so that vLLM tries no other kernel."""
    problem = kernel.problem
    shard = problem.intermediate_size
    if problem.precision is Precision.NVFP4 and shard % problem.format.scale_group:
        return Refusal(f"Expert shards of {shard} cut NVFP4's groups of 16.", _WHOLE_BLOCKS)
    if layer["form"] == "nvfp4" and kernel.name in ("cutlass", "flashinfer_cutlass") and problem.gated and shard % 64:
        return Refusal(
            f"vLLM's {kernel.name} kernel cannot pad NVFP4 expert shards of {shard} to a multiple of 64, and fails "
            "once the weights have loaded.",
            _WHOLE_BLOCKS,
        )
    return None


def _no_kernel(layer: Features, problem: Problem, order: str, objections: list[str]) -> Refusal:
    has_exchange = problem.ep_size > 1 and layer["layout"] not in ("ep", "pcp_ep")
    words = {
        "precision": problem.precision,
        "activation": problem.activation.name,
        "exchange": f", with {layer['layout']}" if has_exchange else "",
        "shard": problem.intermediate_size,
        "hidden": problem.hidden_size,
        "experts": problem.num_experts,
    }
    # Of several classes, that which came furthest says most.
    furthest = max(objections, key=list(_OBJECTIONS).index, default=None)
    objection = _OBJECTIONS.get(str(furthest), "does not take this checkpoint's {precision} here").format(**words)
    if layer["kernel"] != AUTO:
        cause = f"vLLM refuses --moe-backend {layer['kernel']}: that kernel {objection}."
        return Refusal(cause, "Remove the flag.", blames_kernel_flag=True)
    if order.startswith(_REFINED):
        return Refusal(
            f"Expert shards of {problem.intermediate_size} split the FP8 blocks. Only vLLM's Triton kernel takes "
            f"those, and it {objection}.",
            _WHOLE_BLOCKS,
        )
    cause = f"None of vLLM's MoE kernels runs these {problem.precision} experts on this GPU"
    if layer["deep_gemm"] == "on" and problem.format.is_fp8:
        return Refusal(f"{cause}, since VLLM_USE_DEEP_GEMM=1 allows only DeepGEMM's.", "Unset the variable.")
    return Refusal(f"{cause}: the nearest {objection}." if objections else f"{cause}.")


def cutlass_refusal(problem: Problem) -> str | None:
    """Why vLLM would not run this problem through FlashInfer's CUTLASS kernel, though `TunedMoE` does."""
    if problem.has_bias and problem.precision is not Precision.MXFP4:
        return "it passes biases only with mxfp4 weights"
    return shape_refusal(problem)
