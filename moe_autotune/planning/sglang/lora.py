"""The runners that can carry LoRA adapters on the experts (SGLang's `lora/layers.py`, `arg_groups/lora_hook.py`)."""

from moe_autotune.formats import Precision
from moe_autotune.planning.kernel import AUTO
from moe_autotune.planning.model import Model
from moe_autotune.planning.sglang.deployment import SglangDeployment

_NEW_BACKEND = "triton_v2"  # of --lora-backend
_OLD_RUNNERS = ("triton", "experimental_sgl_trtllm", "experimental_sgl_marlin")


def lora_runner(deployment: SglangDeployment, model: Model) -> str | None:
    """The runner that SGLang picks for the adapters' sake, if it does."""
    is_picked = deployment.moe_backend == AUTO and deployment.lora_backend == _NEW_BACKEND
    if not is_picked or deployment.adapts_experts is False:
        return None
    return "lora_marlin" if model.precision.quantized else "lora_cutedsl"


def lora_objection(runner: str, deployment: SglangDeployment, model: Model) -> str | None:
    """Why the runner stops a server whose adapters reach the experts. It follows the runner's name."""
    if deployment.lora_backend == _NEW_BACKEND:
        is_paired = runner.startswith("lora_")
        return None if is_paired else f"does not go with --lora-backend {_NEW_BACKEND}. Remove --moe-runner-backend"
    if runner.startswith("lora_"):
        return f"needs --lora-backend {_NEW_BACKEND}. Add that"
    has_marlin_info = model.precision is Precision.NVFP4 or model.checkpoint.method == "compressed_tensors"
    if runner in _OLD_RUNNERS or (runner == "marlin" and (has_marlin_info or not model.precision.quantized)):
        return None
    if model.precision.facts.is_four_bit:
        return f"takes no LoRA adapters. Give --lora-backend {_NEW_BACKEND}, and no --moe-runner-backend"
    return "takes no LoRA adapters. Give --moe-runner-backend triton"
