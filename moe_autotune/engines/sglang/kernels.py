"""The MoE kernel that SGLang runs for a job, and what it refuses of that layer."""

from dataclasses import replace
from functools import partial

from moe_autotune.core.device import Device, Family
from moe_autotune.core.errors import suggestion
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, LEAST_FP8_BLOCK, split_block
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.lora import lora_refusal
from moe_autotune.engines.sglang.runners import (
    DEEPSEEK_CLASSES,
    QWEN_CLASSES,
    REMOVE_RUNNER,
    TRTLLM_RUNNERS,
    find_runner,
    runner_refusal,
)
from moe_autotune.engines.sglang.triton.space import fails_on_split_blocks
from moe_autotune.server import scratch
from moe_autotune.server.kernel import AUTO, UNKNOWN, Kernel, Refusal
from moe_autotune.server.model import Model

KERNEL_NAMES = ("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_mxfp4", "deep_gemm", "marlin")
_NOT_FOR_NVIDIA = ("aiter", "intel_xpu")
_MODELOPT_PRECISIONS = (Precision.FP8, Precision.NVFP4)
_SWIZZLED_ROWS = 128  # of NVFP4's scales
_RUNNERS_AFTER = {  # which runners can follow each all-to-all backend
    **dict.fromkeys(("deepep", "deepep_v2", "mooncake", "nixl", "pplx"), ("deep_gemm",)),
    "flashinfer_nvlink_one_sided": ("flashinfer_cutlass", "flashinfer_trtllm", "deep_gemm"),
    "flashinfer_megamoe": ("flashinfer_megamoe",),
}
_NAME_TARGETS = "If they do not, show that with --lora-target-modules."
TUNED_BY = {"triton": "sglang_triton", "flashinfer_cutlass": "flashinfer_cutlass"}
SCRATCH = {
    **dict.fromkeys((*TRTLLM_RUNNERS, "flashinfer_mxfp4"), scratch.fused_activation),
    "deep_gemm": scratch.deep_gemm,
}


def find_kernel(deployment: SglangDeployment, model: Model, problem: Problem, device: Device) -> Kernel | Refusal:
    """What SGLang runs for that shard under the deployment's own --moe-runner-backend."""
    name = find_runner(deployment, model, device)
    if deployment.moe_backend != AUTO and name not in _runner_names(deployment):
        hint = suggestion(name, _runner_names(deployment))
        return Refusal(f"SGLang has no --moe-runner-backend {name[:60]} for NVIDIA GPUs.", hint)
    if name == "flashinfer_cutlass" and _falls_back_to_triton(deployment, model, device):
        name = "triton"
    if refusal := _refusal(name, deployment, model, problem, device):
        return refusal
    risk = None
    if deployment.rules.lacks_class(model):
        risk = f"SGLang {deployment.release.version} has no {model.architecture} of its own. Use a later release."
    elif name != UNKNOWN and deployment.adapts_experts is not False:
        refusal = lora_refusal(name, deployment, model)
        if refusal and deployment.adapts_experts and deployment.rules.is_recent:
            return refusal
        if refusal:
            risk = f"If the adapters reach the experts, the server may stop: {refusal.reason} {_NAME_TARGETS}"
    checked = not risk and _is_known_to_run(name, deployment, model, problem, device)
    hidden_multiple, shard_multiple = _multiples(name, problem)
    shard = round_up(problem.intermediate_size, shard_multiple)
    is_partial = _keeps_partial_blocks(name, model, problem)
    block = FP8_BLOCK if is_partial else split_block(shard)
    return Kernel(
        name=name,
        problem=problem,
        device=device,
        hidden_size=round_up(problem.hidden_size, hidden_multiple),
        intermediate_size=shard,
        scratch=SCRATCH.get(name, scratch.two_buffers),
        fp8_block=block if problem.format.block_scaled else None,
        backend=TUNED_BY.get(name) if checked and not is_partial else None,
        is_monolithic=name == "flashinfer_trtllm",
        checked=checked,
        risk=risk,
    )


def widens_experts(runner: str, model: Model) -> bool:
    """Triton has no kernel for MXFP4, so the experts are turned into bf16 as they load."""
    return runner == "triton" and model.precision is Precision.MXFP4 and model.checkpoint.method in ("", "mxfp4")


def _runner_names(deployment: SglangDeployment) -> list[str]:
    return [name for name in deployment.rules.choices("--moe-runner-backend") if name not in _NOT_FOR_NVIDIA]


def _multiples(name: str, problem: Problem) -> tuple[int, int]:
    """To what it pads the hidden size and the shard."""
    if problem.precision is Precision.MXFP4:
        return (1, 64) if name in ("triton", "triton_kernel") else (256, 128)
    return 1, 128 if name in TRTLLM_RUNNERS else 1


def _falls_back_to_triton(deployment: SglangDeployment, model: Model, device: Device) -> bool:
    """Its own FP8 method has no CUTLASS path. The arguments refuse the pair only if they know the method by then."""
    is_fp8 = model.precision.facts.is_fp8 and model.checkpoint.method == "fp8"
    names_method = model.architecture in (*DEEPSEEK_CLASSES, *QWEN_CLASSES, "Glm4MoeForCausalLM")
    is_known = bool(deployment.quantization) or (names_method and device.family is Family.BLACKWELL)
    is_split_well = deployment.moe_ep_size in (1, deployment.tensor_parallel_size)
    return is_fp8 and not is_known and is_split_well and deployment.rules.has("triton_in_place_of_cutlass")


def _refusal(name: str, deployment: SglangDeployment, model: Model, problem: Problem, device: Device) -> Refusal | None:
    refusal = partial(runner_refusal, name)
    exchange, tp = deployment.exchange, deployment.tensor_parallel_size
    followers = _RUNNERS_AFTER.get(exchange or "", KERNEL_NAMES)
    if name in KERNEL_NAMES and name not in followers:
        others = "flashinfer_cutedsl" if model.precision is Precision.NVFP4 else " or ".join(followers)
        fix = f"Give --moe-runner-backend {others}, or another --moe-a2a-backend."
        return refusal(f"takes no tokens from {exchange}", fix)
    if name in TRTLLM_RUNNERS and device.family is not Family.BLACKWELL:
        return refusal("needs a data-centre Blackwell GPU", REMOVE_RUNNER)
    if name in ("deep_gemm", "flashinfer_mxfp4") and not device.has_tma:
        return refusal("needs a Hopper GPU or a later one", REMOVE_RUNNER)
    multiplies_in_fp8 = name == "triton" and problem.format.is_fp8
    if (multiplies_in_fp8 or name == "flashinfer_cutlass") and (lack := device.lacks(problem.precision)):
        return refusal(lack, "Use another checkpoint, or another runner.")
    if name == "flashinfer_cutlass":
        is_modelopt = model.checkpoint.method in ("", "modelopt") and model.precision in _MODELOPT_PRECISIONS
        if model.precision.quantized and not is_modelopt:
            return refusal("takes unquantized checkpoints, and ModelOpt's FP8 and NVFP4", REMOVE_RUNNER)
        if problem.ep_size not in (1, tp):
            return refusal(f"needs --ep-size to be 1 or --tp-size ({tp}), not {problem.ep_size}")
    if name == "cutlass" and problem.format.is_fp8 and problem.ep_size > 1:
        return refusal("takes FP8 only with --ep-size 1")
    if found := _four_bit_refusal(name, deployment, problem, device):
        return found
    return None if _keeps_partial_blocks(name, model, problem) else _block_refusal(name, deployment, problem, device)


def _four_bit_refusal(name: str, deployment: SglangDeployment, problem: Problem, device: Device) -> Refusal | None:
    refusal = partial(runner_refusal, name)
    if problem.precision is Precision.MXFP4 and name == "marlin" and not device.has_tma:
        return refusal("needs a Hopper GPU or a later one for MXFP4", REMOVE_RUNNER)
    if problem.precision is not Precision.NVFP4:
        return None
    if name == "marlin" and not deployment.rules.has("nvfp4_marlin"):
        return Refusal("This release runs NVFP4 experts only with Blackwell's own kernels.", "Use a later release.")
    if name == "triton":
        return refusal("takes no NVFP4", REMOVE_RUNNER)
    is_swizzled = name in ("flashinfer_cutlass", "cutlass")
    if is_swizzled and problem.activation.gated and problem.up_size % _SWIZZLED_ROWS:
        return refusal(
            f"takes gated NVFP4 shards only in multiples of {_SWIZZLED_ROWS // 2}, not {problem.intermediate_size}",
            "Use a larger --ep-size.",
        )
    return None


def _keeps_partial_blocks(name: str, model: Model, problem: Problem) -> bool:
    """One family leaves the checkpoint's blocks as they are where TP cuts them. We do not tune that."""
    is_cut = problem.format.block_scaled and problem.intermediate_size % FP8_BLOCK > 0
    return is_cut and name == "triton" and problem.ep_size == 1 and model.architecture.startswith("BailingMoeV3")


def _block_refusal(name: str, deployment: SglangDeployment, problem: Problem, device: Device) -> Refusal | None:
    refusal = partial(runner_refusal, name)
    shard = problem.intermediate_size
    if not problem.format.block_scaled or shard % FP8_BLOCK == 0 or name in (*TRTLLM_RUNNERS, UNKNOWN):
        return None
    has_finer_blocks = deployment.rules.has("finer_fp8_blocks")
    if name == "triton" and has_finer_blocks and fails_on_split_blocks(problem):
        return refusal(f"fails in its first batch on FP8 expert shards of {shard}", "Use a larger --ep-size.")
    refines = name == "triton" or (name == "deep_gemm" and device.has_fp4)
    is_whole = (shard * problem.tp_size) % FP8_BLOCK == 0 and problem.hidden_size % FP8_BLOCK == 0
    if has_finer_blocks and refines and is_whole and shard % LEAST_FP8_BLOCK == 0:
        return None
    return refusal(f"cannot cut FP8 blocks of {FP8_BLOCK} to fit expert shards of {shard}", "Use a larger --ep-size.")


def _is_known_to_run(name: str, deployment: SglangDeployment, model: Model, problem: Problem, device: Device) -> bool:
    """Other pairs of runner and precision may start too, or fall back to another runner."""
    precision = problem.precision
    if name == "triton":
        return not problem.format.is_four_bit
    if name == "flashinfer_cutlass":
        return device.has_tma or model.architecture.startswith("NemotronH")
    if name in TRTLLM_RUNNERS:
        is_default = name == find_runner(replace(deployment, moe_backend=AUTO, moe_a2a_backend="none"), model, device)
        return is_default or (precision in (Precision.FP8_BLOCK, Precision.NVFP4) and name == "flashinfer_trtllm")
    if name == "deep_gemm":
        return precision is Precision.FP8_BLOCK
    if name == "flashinfer_mxfp4":
        return precision is Precision.MXFP4
    return name == "marlin" and problem.format.is_four_bit
