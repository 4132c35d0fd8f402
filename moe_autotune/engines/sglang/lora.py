"""The runners that can carry LoRA adapters on the experts (SGLang's `lora/layers.py`, `arg_groups/lora_hook.py`)."""

from functools import partial

from moe_autotune.core.formats import Precision
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.runners import REMOVE_RUNNER, runner_refusal
from moe_autotune.server.kernel import AUTO, Refusal
from moe_autotune.server.model import Model

_NEW_BACKEND = "triton_v2"  # of --lora-backend
_EXPERIMENTAL_RUNNERS = ("experimental_sgl_trtllm", "experimental_sgl_marlin")  # their rules are not described here


def lora_runner(deployment: SglangDeployment, model: Model) -> str | None:
    """The runner that SGLang picks for the adapters' sake, if it does."""
    is_picked = deployment.moe_backend == AUTO and deployment.lora_backend == _NEW_BACKEND
    if not is_picked or deployment.adapts_experts is False or not _takes_new_backend(model):
        return None
    return "lora_marlin" if model.precision.quantized else "lora_cutedsl"


def lora_refusal(runner: str, deployment: SglangDeployment, model: Model) -> Refusal | None:
    """Why the runner stops a server whose adapters reach the experts."""
    refusal = partial(runner_refusal, runner)
    if deployment.lora_backend == _NEW_BACKEND:
        if not _takes_new_backend(model):
            return refusal(
                f"takes no adapters on this checkpoint under --lora-backend {_NEW_BACKEND}", "Remove that flag."
            )
        is_paired = runner.startswith("lora_")
        return None if is_paired else refusal(f"does not go with --lora-backend {_NEW_BACKEND}", REMOVE_RUNNER)
    if runner.startswith("lora_"):
        return refusal(f"needs --lora-backend {_NEW_BACKEND}", "Add that.")
    runners = _old_runners(model)
    if runner in (*runners, *_EXPERIMENTAL_RUNNERS):
        return None
    if runners:
        return refusal("takes no LoRA adapters", f"Give --moe-runner-backend {runners[0]}.")
    if _takes_new_backend(model):
        return refusal("takes no LoRA adapters", f"Give --lora-backend {_NEW_BACKEND}, and no --moe-runner-backend.")
    return refusal("takes no LoRA adapters on this checkpoint's experts, nor does any other", "Use another checkpoint.")


def _old_runners(model: Model) -> tuple[str, ...]:
    """Those for which the checkpoint's method has a `get_triton_quant_info` or `get_marlin_quant_info`."""
    precision, method = model.precision, model.checkpoint.method
    if not precision.quantized:
        return "triton", "marlin"  # which then means Triton too
    if precision.facts.is_fp8:
        return () if method == "modelopt" else ("triton",)
    if precision is Precision.INT4 and method == "compressed_tensors":
        return "marlin", "triton"
    return ("marlin",) if precision is Precision.NVFP4 else ()


def _takes_new_backend(model: Model) -> bool:
    """As its `family_of_config`."""
    is_modelopt_fp8 = model.precision.facts.is_fp8 and model.checkpoint.method == "modelopt"
    return not (model.precision is Precision.INT4 or is_modelopt_fp8 or model.family == "gpt_oss")
