"""The memory budget: what one device has free for MoE scratch, and how that was worked out."""

import os
from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.units import MIB, format_bytes
from moe_autotune.planning.job import Job
from moe_autotune.server.overhead import CONTEXT_BYTES
from moe_autotune.server.weights import PipelineStage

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
    margin_bytes: int | None = None  # what the utilisation leaves, where the engine tunes after sizing its cache
    context_bytes: int = 0  # what was subtracted for CUDA's context

    @property
    def is_given(self) -> bool:
        """By --memory-budget. It then stands for all of the memory but the workspace."""
        return self.source == "memory_budget"


def tuning_budget(job: Job, device: Device, free_bytes: int | None) -> Budget:
    """The budget for tuning one layer on a device that holds nothing else of the model. None is all of its memory."""
    if free_bytes is None:
        free_bytes = device.memory_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    weight_bytes = job.problems(device)[0].weight_bytes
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


def serving_budget(job: Job, device: Device, stage: PipelineStage, free_bytes: int | None) -> Budget:
    """The budget beside the heaviest stage's weights. `free_bytes` is what the live device has before they load."""
    if job.memory_budget_bytes is not None:
        return _given(job.memory_budget_bytes)
    deployment, total_bytes = job.deployment, device.memory_bytes
    share = deployment.memory_share(job.model, device)
    source = "gpu_memory" if free_bytes is None else "live_device"
    start_bytes = total_bytes - device.host_bytes if free_bytes is None else free_bytes
    usable_bytes = int(total_bytes * share)
    text = f"{format_bytes(total_bytes)} x {share:g} utilisation"
    if start_bytes < usable_bytes:
        usable_bytes, text = start_bytes, f"{format_bytes(start_bytes)} free" + ("" if free_bytes is None else " now")
    elif job.engine.fills_memory_first and stage.weights_bytes <= usable_bytes:
        text = f"{format_bytes(start_bytes)} - {format_bytes(usable_bytes)} ({share:g}) for weights and KV cache"
        return Budget(bytes=start_bytes - usable_bytes, source=source, explanation=text)

    # Below a utilisation of one, what lies outside it has room for CUDA's context.
    outside_bytes = start_bytes - usable_bytes
    context_bytes = max(CONTEXT_BYTES - outside_bytes, 0)
    if context_bytes:
        text += f" - {format_bytes(context_bytes)} for CUDA itself"
    text += f" - {format_bytes(stage.expert_bytes)} of expert weights"
    if stage.other_bytes:
        text += f" - {format_bytes(stage.other_bytes)}{'' if stage.is_sized else ' or more'} of other weights"
    return replace(
        _remainder(usable_bytes - context_bytes, stage.weights_bytes, source, text),
        optimistic=not stage.is_sized,
        margin_bytes=outside_bytes if deployment.tunes_after_cache else None,
        context_bytes=context_bytes,
    )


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
