"""The memory budget: what one device has free for MoE scratch, and how that was worked out."""

import os
from dataclasses import dataclass, replace

from moe_autotune.device import Device
from moe_autotune.planning.job import Job
from moe_autotune.units import MIB, ceil_div, format_bytes

# vLLM's default where the KV cache is sized up front. The rest covers the CUDA context and communication buffers.
DEFAULT_UTILIZATION = 0.92
# What CUDA takes outside PyTorch's allocator once a bare context has been probed: cuBLAS, loaded kernels and graphs.
# It is an estimate that no GPU has checked. `selftest` reports the real figure.
CUDA_ALLOWANCE_BYTES = 512 * MIB


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Memory per device for MoE scratch, weights aside."""

    bytes: int  # never negative
    source: str  # memory_budget, live_device or gpu_memory
    explanation: str
    weight_bytes: int = 0  # what was subtracted for weights
    shortfall_bytes: int = 0  # by how much the weights alone do not fit
    optimistic: bool = False  # only the routed experts' weights are known exactly
    margin_bytes: int | None = None  # what the utilisation leaves outside vLLM's share; None where it is unknown


def tuning_budget(job: Job, device: Device, free_bytes: int | None) -> Budget:
    """The budget for tuning one layer on a device that holds nothing else of the model. None is the host's memory."""
    if free_bytes is None:
        free_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    weight_bytes = job.problems()[0].weight_bytes
    usable_bytes = usable_for_tuning(device, free_bytes)
    if job.memory_budget_bytes is not None and job.memory_budget_bytes <= usable_bytes - weight_bytes:
        return _given(job.memory_budget_bytes)
    text = f"{format_bytes(free_bytes)} free"
    if device.kind == "cuda":
        text += f" - {format_bytes(CUDA_ALLOWANCE_BYTES)} for CUDA itself"
    text += f" - {format_bytes(weight_bytes)} for one layer's weights"
    return _remainder(usable_bytes, weight_bytes, "live_device", text)


def usable_for_tuning(device: Device, free_bytes: int) -> int:
    """What a worker's allocator can have of the memory that a probe found free."""
    return max(free_bytes - CUDA_ALLOWANCE_BYTES, 0) if device.kind == "cuda" else free_bytes


def serving_budget(job: Job, device: Device, free_bytes: int | None = None) -> Budget:
    """The budget beside the whole model's weights. `free_bytes` is what the live device has before they load."""
    if job.memory_budget_bytes is not None:
        return _given(job.memory_budget_bytes)
    deployment, total = job.deployment, device.memory_bytes
    fraction = deployment.gpu_memory_utilization
    expert_bytes, other_bytes, is_exact = _weight_bytes(job)
    weight_bytes = expert_bytes + other_bytes
    source = "gpu_memory" if free_bytes is None else "live_device"
    usable = int(total * (fraction or DEFAULT_UTILIZATION))
    text = f"{format_bytes(total)} x {fraction or DEFAULT_UTILIZATION:g} utilisation"
    start = total if free_bytes is None else free_bytes
    margin_bytes = None if start < usable or job.engine.fills_memory_first else start - usable
    if start < usable:
        usable, text = start, f"{format_bytes(start)} free now"
    elif job.engine.fills_memory_first and fraction and weight_bytes <= usable:
        text = f"{format_bytes(start)} - {format_bytes(usable)} ({fraction:g}) for weights and KV cache"
        return Budget(bytes=start - usable, source=source, explanation=text)
    text += f" - {format_bytes(expert_bytes)} of expert weights"
    if other_bytes:
        text += f" - {format_bytes(other_bytes)}{'' if is_exact else ' or more'} of other weights"
    return replace(_remainder(usable, weight_bytes, source, text), optimistic=not is_exact, margin_bytes=margin_bytes)


def _given(size_bytes: int) -> Budget:
    return Budget(bytes=size_bytes, source="memory_budget", explanation="from --memory-budget")


def _remainder(usable_bytes: int, weight_bytes: int, source: str, explanation: str) -> Budget:
    return Budget(
        bytes=max(usable_bytes - weight_bytes, 0),
        source=source,
        explanation=explanation,
        weight_bytes=weight_bytes,
        shortfall_bytes=max(weight_bytes - usable_bytes, 0),
    )


def _weight_bytes(job: Job) -> tuple[int, int, bool]:
    """One rank's routed experts, its share of the other weights, and whether that is more than a lower bound."""
    model, deployment = job.model, job.deployment
    stages = deployment.pipeline_parallel_size
    expert_bytes = job.problems()[0].weight_bytes * ceil_div(model.num_moe_layers, stages)
    unsplit = Job(model=model)
    all_experts = unsplit.problems()[0].weight_bytes * model.num_moe_layers
    shares = deployment.dense_tp_size * stages
    # A smaller checkpoint is a partial download, or only pointers to the files.
    if model.checkpoint_bytes is None or model.checkpoint_bytes < all_experts:
        return expert_bytes, model.least_other_bytes // shares, False
    return expert_bytes, ceil_div(model.checkpoint_bytes - all_experts, shares), True
