"""What a server would lose by a change of kernel, though the layer's timing cannot show it."""

from moe_autotune.core.device import Device
from moe_autotune.core.variables import KERNELS_VARIABLE
from moe_autotune.planning.choice.repeatability import is_repeatable
from moe_autotune.planning.job import Job
from moe_autotune.server.families import deep_gemm_costs_accuracy
from moe_autotune.server.kernel import Kernel


def objection_to_switch(job: Job, changed: Job, device: Device, *, allows_varying: bool = False) -> str | None:
    """Why `changed` must not be advised in the place of `job`, however fast its layer is."""
    engine, before, after = job.engine, job.kernel(device), changed.kernel(device)
    if not (isinstance(before, Kernel) and isinstance(after, Kernel)):
        return None
    if not allows_varying and is_repeatable(job, device) and not is_repeatable(changed, device):
        return "it sums with atomics, so results would vary between runs, which they do not today"
    if before.name != after.name == "deep_gemm" and deep_gemm_costs_accuracy(changed.model, device):
        return "vLLM has found that its power-of-two scales cost this model accuracy on Blackwell"
    if _defers_finalize(job, before) and not _defers_finalize(changed, after):
        return (
            f"with {before.name}, {engine.title} can sum this model's experts inside the step that follows the "
            "layer. That saving would be lost, and it is not timed"
        )
    if _races(changed, after) and not _races(job, before):
        return f"{engine.title}'s kernel overwrites an input that this model's shared expert reads on another stream"
    return None


def _defers_finalize(job: Job, kernel: Kernel) -> bool:
    return job.engine.defers_finalize(job.deployment, job.model, kernel)


def _races(job: Job, kernel: Kernel) -> bool:
    """Under our kernels' variable, the layer keeps its input."""
    keeps_input = bool(job.variables.get(KERNELS_VARIABLE))
    return not keeps_input and job.engine.overwrites_shared_input(job.deployment, job.model, kernel)
