"""What SGLang does around and inside its MoE runners, which a timing of the layer must copy, or leaves out."""

from dataclasses import replace

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.buckets import MAX_TOKENS
from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.sglang.runners import DEEPSEEK_CLASSES, QWEN_CLASSES, TRTLLM_RUNNERS
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Kernel, Refusal
from moe_autotune.server.model import Model

# How the names of the model classes begin that call `FusedMoE.forward_deferred_finalize`.
_DEFERRING = (*DEEPSEEK_CLASSES, "DeepseekV4", "KimiK3", "MiniMaxM3", "MiMoV2", "Qwen3Next", "Qwen3_5", "Qwen4")
_DEFERRING_IN_ANY_PRECISION = ("MistralLarge4", "Qwen4")
_MOST_REQUESTS = 4096  # by default, on each attention rank
_PREFILL_TUNERS = ("Glm5Next", "KimiK3")  # the model classes that tune their experts for prefill too


def complete_setup(
    setup: ServerSetup, deployment: Deployment, model: Model, kernel: Kernel | Refusal, device: Device
) -> ServerSetup:
    """It tunes on one batch of decodes. TRT-LLM's kernels then cover only that size, and CUTLASS covers all."""
    is_cutlass = device.family is not Family.BLACKWELL or (isinstance(kernel, Kernel) and "cutlass" in kernel.name)
    is_asked = "SGLANG_FLASHINFER_AUTOTUNE_EXTEND" in dict(setup.variables)
    has_wide_decodes = bool(deployment.speculative_method)  # by how much is not known here
    if is_cutlass or is_asked or has_wide_decodes or model.architecture.startswith(_PREFILL_TUNERS):
        return replace(setup, startup_tuned_tokens=MAX_TOKENS)
    attention_ranks = deployment.tensor_parallel_size // deployment.dense_tp_size
    requests = deployment.max_num_seqs or _MOST_REQUESTS * attention_ranks
    next_power_of_two = 1 << (requests - 1).bit_length()  # which it gives FlashInfer as its cap
    return replace(setup, startup_tuned_tokens=next_power_of_two)


def defers_finalize(deployment: Deployment, model: Model, kernel: Kernel) -> bool:
    """Whether the sum over experts can go into adding the shared expert, or into the all-reduce."""
    name = model.architecture
    if deployment.exchange or not name.startswith(_DEFERRING):
        return False
    if kernel.name == "flashinfer_mxfp4":
        return kernel.device.has_fp4 and name.startswith(("DeepseekV4", "KimiK3"))
    can_defer = model.precision is Precision.NVFP4 or name.startswith(_DEFERRING_IN_ANY_PRECISION)
    return can_defer and kernel.name in TRTLLM_RUNNERS


def overwrites_shared_input(deployment: Deployment, model: Model, kernel: Kernel) -> bool:
    """In a graph, a shared expert that is not fused runs on a second stream. Only Qwen's is given a copy."""
    is_fused = kernel.problem.top_k > model.top_k
    runs_apart = model.num_shared_experts > 0 and not is_fused and model.architecture not in QWEN_CLASSES
    return kernel.name == "triton" and runs_apart and deployment.has_graphs


def reserves_workspace(model: Model, kernel: CallMemory) -> bool:
    """MXFP4 experts in an FP8 or ModelOpt checkpoint go through another class, which allocates in each call."""
    is_trtllm = kernel.name == "flashinfer_mxfp4" and kernel.device.family is Family.BLACKWELL
    return is_trtllm and model.checkpoint.method not in ("fp8", "modelopt")


def marlin_adds_atomically(problem: Problem, device: Device) -> bool:
    """Its `use_atomic_add`, in `fused_marlin_moe.py`."""
    return device.has_tma and problem.precision is not Precision.MXFP4
