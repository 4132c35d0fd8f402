"""The MoE call of a draft layer that a quantized checkpoint leaves in 16 bits. It runs on a kernel of its own."""

from dataclasses import replace

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.planning.fit.budget import Budget
from moe_autotune.planning.fit.verdict import CallPlan
from moe_autotune.planning.job import Job
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.kernel import AUTO, Kernel


def draft_call(job: Job, device: Device, budget: Budget) -> CallPlan | None:
    """None where there is no such layer. One that is quantized like the others shares their workspace."""
    is_wide = any(layer.has_wide_experts for layer in job.model.body.draft_layers)
    if not (job.deployment.loads_draft_layers and is_wide):
        return None
    model = replace(job.model, precision=Precision.BF16, per_channel=False, checkpoint=Checkpoint())
    # A kernel that does not take 16 bits can only be the model's, so the draft must have been given another.
    for name in (job.deployment.moe_backend, AUTO):
        draft = replace(job, model=model, deployment=replace(job.deployment, moe_backend=name))
        if isinstance(kernel := draft.kernel(device), Kernel):
            return CallPlan(draft, kernel.memory, budget.bytes, None, kernel.keeps_workspace, kernel.checked)
    return None
