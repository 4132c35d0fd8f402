"""What stops SGLang before memory matters, other than the MoE layer itself."""

from moe_autotune.device import Device
from moe_autotune.planning.deployment import Deployment
from moe_autotune.planning.model import Model
from moe_autotune.planning.refusals import length_refusal, split_refusal


def find_refusals(deployment: Deployment, model: Model, device: Device) -> list[str]:
    """Each as sentences: the cause, then the fix."""
    reasons = [
        split_refusal(deployment, model),
        length_refusal(deployment, model, "--context-length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"),
    ]
    return [reason for reason in reasons if reason]
