"""Whether `tune` can set a job's kernel beside the engine's others, on one GPU."""

from moe_autotune.core.device import Device
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import Kernel


def obstacle_to_comparing(job: Job, device: Device) -> str | None:
    """As whole sentences."""
    engine, kernel = job.engine, job.kernel(device)
    if not isinstance(kernel, Kernel):
        return f"The server would not start. {kernel.reason}"
    if kernel.is_batched or job.tokens(device).per_expert:
        return f"With this all-to-all backend {engine.title} runs batched kernels, which cannot be timed on one GPU."
    if obstacle := job.deployment.obstacle_to_timing:
        return obstacle
    if job.deployment.enable_deterministic_inference:
        mode = job.deployment.deterministic_switch
        return f"{mode} promises results that another kernel or table would change. Leave it out to compare kernels."
    if kernel.name not in engine.layer.kernels:
        return f"{engine.title} would run {kernel.name}, which cannot be timed, so nothing is compared with it."
    return None
