"""The MoE runner that SGLang picks (its `srt/arg_groups/model_overrides/`), and what it refuses.

These rules were read from the source. Unlike vLLM's, they cannot be run without a GPU.
"""

from functools import partial

from moe_autotune.core.device import Device, Family
from moe_autotune.core.errors import suggestion
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK, LEAST_FP8_BLOCK, split_block
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.lora import lora_refusal, lora_runner
from moe_autotune.engines.sglang.runners import REMOVE_RUNNER, TRTLLM_RUNNERS, find_runner, runner_refusal
from moe_autotune.engines.sglang.triton.space import fails_on_split_blocks
from moe_autotune.server import scratch
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Kernel, Refusal
from moe_autotune.server.model import Model

KERNEL_NAMES = ("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_mxfp4", "deep_gemm", "marlin")
_UNCHECKED_NAMES = (
    *("flashinfer_trtllm_routed", "experimental_sgl_trtllm", "flashinfer_cutedsl", "flashinfer_megamoe", "cutlass"),
    *("humming", "experimental_sgl_marlin", "lora_cutedsl", "lora_triton", "lora_marlin", "hpc_ops", "gluon"),
)
_A2A_RUNNERS = {  # which runners can follow each all-to-all backend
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


def find_kernel(deployment: Deployment, model: Model, problem: Problem, device: Device) -> Kernel | Refusal:
    """What SGLang runs for that shard under the deployment's own --moe-runner-backend."""
    assert isinstance(deployment, SglangDeployment)
    requested = lora_runner(deployment, model) or deployment.moe_backend
    name = find_runner(requested, deployment.moe_a2a_backend, model, device)
    if name not in (*KERNEL_NAMES, *_UNCHECKED_NAMES):
        hint = suggestion(name, KERNEL_NAMES)
        return Refusal(f"SGLang has no --moe-runner-backend {name[:60]} for NVIDIA GPUs.", hint)
    if refusal := _refusal(name, deployment, model, problem, device):
        return refusal
    risk = None
    if deployment.adapts_experts is not False and (refusal := lora_refusal(name, deployment, model)):
        if deployment.adapts_experts:
            return refusal
        risk = f"If the adapters reach the experts, the server stops: {refusal.reason} {_NAME_TARGETS}"
    checked = not risk and _is_known_to_run(name, model, problem, device)
    pads = name in (*TRTLLM_RUNNERS, "flashinfer_mxfp4") or problem.precision is Precision.MXFP4
    shard = round_up(problem.intermediate_size, 128 if pads else 1)
    is_partial = _keeps_partial_blocks(name, model, problem)
    block = FP8_BLOCK if is_partial else split_block(shard)
    return Kernel(
        name=name,
        problem=problem,
        device=device,
        hidden_size=round_up(problem.hidden_size, 256 if problem.precision is Precision.MXFP4 else 1),
        intermediate_size=shard,
        scratch=SCRATCH.get(name, scratch.two_buffers),
        fp8_block=block if problem.format.block_scaled else None,
        backend=TUNED_BY.get(name) if checked and not is_partial else None,
        is_monolithic=name == "flashinfer_trtllm",
        checked=checked,
        risk=risk,
    )


def _refusal(name: str, deployment: SglangDeployment, model: Model, problem: Problem, device: Device) -> Refusal | None:
    refusal = partial(runner_refusal, name)
    a2a, tp = deployment.moe_a2a_backend, deployment.tensor_parallel_size
    if a2a in _A2A_RUNNERS and name in KERNEL_NAMES and name not in _A2A_RUNNERS[a2a]:
        others = "flashinfer_cutedsl" if model.precision is Precision.NVFP4 else " or ".join(_A2A_RUNNERS[a2a])
        return refusal(
            f"takes no tokens from {a2a}", f"Give --moe-runner-backend {others}, or another --moe-a2a-backend."
        )
    if name in TRTLLM_RUNNERS and device.family is not Family.BLACKWELL:
        return refusal("needs a data-centre Blackwell GPU", REMOVE_RUNNER)
    if name in ("deep_gemm", "flashinfer_mxfp4") and not device.has_tma:
        return refusal("needs a Hopper GPU or a later one", REMOVE_RUNNER)
    multiplies_in_fp8 = name == "triton" and problem.format.is_fp8
    if (multiplies_in_fp8 or name == "flashinfer_cutlass") and (lack := device.lacks(problem.precision)):
        return refusal(lack, "Use another checkpoint, or another runner.")
    if name == "flashinfer_cutlass":
        if model.precision.quantized and (model.checkpoint.method not in ("", "modelopt") or not _is_modelopt(model)):
            return refusal("takes unquantized checkpoints, and ModelOpt's FP8 and NVFP4", REMOVE_RUNNER)
        if problem.ep_size not in (1, tp):
            return refusal(f"needs --ep-size to be 1 or --tp-size ({tp}), not {problem.ep_size}")
    if name == "cutlass" and problem.format.is_fp8 and problem.ep_size > 1:
        return refusal("takes FP8 only with --ep-size 1")
    return None if _keeps_partial_blocks(name, model, problem) else _block_refusal(name, problem, device)


def _is_modelopt(model: Model) -> bool:
    """Whether ModelOpt writes checkpoints of that precision for this runner."""
    return model.precision in (Precision.FP8, Precision.NVFP4)


def _keeps_partial_blocks(name: str, model: Model, problem: Problem) -> bool:
    """One family leaves the checkpoint's blocks as they are where TP cuts them. We do not tune that."""
    is_cut = problem.format.block_scaled and problem.intermediate_size % FP8_BLOCK > 0
    return is_cut and name == "triton" and problem.ep_size == 1 and model.architecture.startswith("BailingMoeV3")


def _block_refusal(name: str, problem: Problem, device: Device) -> Refusal | None:
    refusal = partial(runner_refusal, name)
    shard = problem.intermediate_size
    if not problem.format.block_scaled or shard % FP8_BLOCK == 0 or name in TRTLLM_RUNNERS:
        return None
    if name == "triton" and fails_on_split_blocks(problem):
        return refusal(f"fails in its first batch on FP8 expert shards of {shard}", "Use a larger --ep-size.")
    refines = name == "triton" or (name == "deep_gemm" and device.has_fp4)
    is_whole = (shard * problem.tp_size) % FP8_BLOCK == 0 and problem.hidden_size % FP8_BLOCK == 0
    if refines and is_whole and shard % LEAST_FP8_BLOCK == 0:
        return None
    return refusal(f"cannot cut FP8 blocks of {FP8_BLOCK} to fit expert shards of {shard}", "Use a larger --ep-size.")


def _is_known_to_run(name: str, model: Model, problem: Problem, device: Device) -> bool:
    """Other pairs of runner and precision may start too, or fall back to another runner."""
    precision = problem.precision
    if name == "triton":
        return not problem.format.is_four_bit
    if name == "flashinfer_cutlass":
        return device.has_tma or model.architecture.startswith("NemotronH")
    if name in TRTLLM_RUNNERS:
        is_default = name == find_runner("auto", "none", model, device)
        return is_default or (precision in (Precision.FP8_BLOCK, Precision.NVFP4) and name == "flashinfer_trtllm")
    if name == "deep_gemm":
        return precision is Precision.FP8_BLOCK
    if name == "flashinfer_mxfp4":
        return precision is Precision.MXFP4
    return name == "marlin" and problem.format.is_four_bit
