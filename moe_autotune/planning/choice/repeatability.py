"""Whether the kernel that a job runs gives the same bits on every run, as far as its engine's source shows."""

from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import Kernel

_ON = ("1", "true", "yes", "y")


def is_repeatable(job: Job, device: Device) -> bool:
    """False where the kernel may sum with atomics. A job that runs no kernel has not asked for that."""
    kernel = job.kernel(device) if device.is_gpu else None
    if not isinstance(kernel, Kernel):
        return True
    if kernel.name == "marlin":
        return not job.engine.marlin_adds_atomically(kernel.problem, device)
    return not (_has_fused_finalize(job, kernel) and _allows_fused_finalize(job))


def _has_fused_finalize(job: Job, kernel: Kernel) -> bool:
    if kernel.name == "flashinfer_cutedsl":  # vLLM turns it off in its kernel for Hopper
        return kernel.problem.precision is Precision.NVFP4
    # Only FlashInfer's tuner picks CUTLASS's fused tactics. Under our plugin, the cache does.
    is_picked_by_tuner = job.deployment.enable_flashinfer_autotune and not job.deployment.plugin_backend
    is_cutlass = kernel.name == CutlassSpace.name
    return is_cutlass and is_picked_by_tuner and CutlassSpace(kernel.problem, kernel.device).can_fuse


def _allows_fused_finalize(job: Job) -> bool:
    variable = job.engine.cutlass.fused_finalize_variable
    return variable is None or job.variables.get(variable, "").lower() in _ON
