"""Whether `tune` can set a job's kernel beside the engine's others, on one GPU."""

from moe_autotune.core.device import Device
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.planning.job import Job
from moe_autotune.server.kernel import Kernel

_INVARIANT_VARIABLE = "VLLM_BATCH_INVARIANT"
_INVARIANT_FLAG = "--enable-deterministic-inference"


def obstacle_to_comparing(job: Job, device: Device) -> str | None:
    """As whole sentences."""
    engine, kernel = job.engine, job.kernel(device)
    if not isinstance(kernel, Kernel):
        return f"The server would not start. {kernel.reason}"
    if kernel.is_batched or job.tokens(device).per_expert:
        return f"With this all-to-all backend {engine.title} runs batched kernels, which cannot be timed on one GPU."
    if isinstance(job.deployment, SglangDeployment) and job.deployment.moe_a2a_backend != "none":
        return "With --moe-a2a-backend, SGLang builds another layer, which cannot be timed on one GPU."
    if isinstance(job.deployment, SglangDeployment) and job.deployment.adapts_experts is not False:
        return (
            "With LoRA adapters on the experts, SGLang builds another layer, which cannot be timed. "
            "If yours leave the experts alone, show that with --lora-target-modules."
        )
    if mode := _invariant_mode(job):
        return f"{mode} promises results that another kernel or table would change. Leave it out to compare kernels."
    if kernel.name not in engine.layer.kernels:
        return f"{engine.title} would run {kernel.name}, which cannot be timed, so nothing is compared with it."
    return None


def _invariant_mode(job: Job) -> str | None:
    """The flag or variable that makes a token's result independent of its batch, if the job has one."""
    if job.variables.get(_INVARIANT_VARIABLE, "0").strip() not in ("", "0"):
        return _INVARIANT_VARIABLE
    unread = {"--" + name.lstrip("-").replace("_", "-") for name in job.ignored}
    return _INVARIANT_FLAG if _INVARIANT_FLAG in unread else None
