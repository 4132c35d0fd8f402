"""What MOE_AUTOTUNE_WORKSPACE does to a job, by the rule that the plugins follow."""

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.device import Family
from moe_autotune.core.units import ceil_div
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.planning.job import Job
from moe_autotune.planning.plugins import left_out
from moe_autotune.server.allocator import Allocation
from moe_autotune.server.pieces import (
    OFFLOADS_EXPERTS,
    RESERVES_WORKSPACE,
    SUMS_EXPERTS_ITSELF,
    KernelContext,
    obstacle,
)

# The plugins see these habits in the layer itself. A plan has only the model's class, and the flags, to go by.
_SUMS_EXPERTS_ITSELF = ("MuseSpark", "Ergo")
_OFFLOAD_FLAGS = ("kt_weight_path", "enable_paged_experts")
_FP8_BYTES_PER_128_VALUES = 132  # with their scale


def job_obstacle(job: Job, kernel: CallMemory, is_batched: bool) -> str | None:
    """Why the plugin would leave that kernel's workspace as it is, to follow "because"."""
    if reason := left_out(job.engine, job.deployment.release, job.variables, WORKSPACE_VARIABLE):
        return reason
    if job.model.architecture.startswith(_SUMS_EXPERTS_ITSELF):
        return SUMS_EXPERTS_ITSELF
    unread = {name.lstrip("-").replace("-", "_") for name in job.ignored}
    if unread.intersection(_OFFLOAD_FLAGS):
        return OFFLOADS_EXPERTS
    if _reserves_workspace(job, kernel):
        return RESERVES_WORKSPACE
    exchange, has_lora = job.deployment.exchange, job.deployment.has_lora
    return obstacle(KernelContext(kernel=kernel.name, exchange=exchange, is_batched=is_batched, has_lora=has_lora))


def _reserves_workspace(job: Job, kernel: CallMemory) -> bool:
    """MXFP4 experts in an FP8 or ModelOpt checkpoint go through another class, which allocates in each call."""
    is_trtllm = kernel.name == "flashinfer_mxfp4" and kernel.device.family is Family.BLACKWELL
    return is_trtllm and job.model.checkpoint.method not in ("fp8", "modelopt")


def piece_tensors(memory: CallMemory, tokens: int, piece_tokens: int, keeps_workspace: bool) -> list[Allocation]:
    """What a call that is cut holds beside a piece's workspace, and one that is whole does not."""
    if not keeps_workspace:  # most such kernels allocate their output too, which is then copied
        return [Allocation(memory.hidden_bytes(piece_tokens))]
    # vLLM can no longer lay the output over the workspace.
    tensors = [Allocation(memory.hidden_bytes(tokens), is_kept=True)]
    if memory.problem.format.is_fp8 and not memory.quantized_input_bytes(tokens):
        # The workspace's figure then holds the quantized input, but only a piece's.
        values = (tokens - piece_tokens) * memory.problem.hidden_size
        tensors.append(Allocation(ceil_div(values, 128) * _FP8_BYTES_PER_128_VALUES))
    return tensors
