"""The runners that can carry LoRA adapters on the experts (SGLang's `lora/layers.py`, `arg_groups/lora_hook.py`)."""

from functools import partial

from moe_autotune.core.formats import Precision
from moe_autotune.engines.sglang.deployment import SglangDeployment
from moe_autotune.engines.sglang.runners import NEW_LORA_BACKEND, REMOVE_RUNNER, runner_refusal, takes_new_lora_backend
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model

_EXPERIMENTAL_RUNNERS = ("experimental_sgl_trtllm", "experimental_sgl_marlin")  # their rules are not described here


def lora_refusal(runner: str, deployment: SglangDeployment, model: Model) -> Refusal | None:
    """Why the runner stops a server whose adapters reach the experts."""
    refusal = partial(runner_refusal, runner)
    flag = f"--lora-backend {NEW_LORA_BACKEND}"
    if deployment.lora_backend == NEW_LORA_BACKEND:
        if not takes_new_lora_backend(model):
            return refusal(f"takes no adapters on this checkpoint under {flag}", "Remove that flag.")
        is_paired = runner.startswith("lora_")
        return None if is_paired else refusal(f"does not go with {flag}", REMOVE_RUNNER)
    if runner.startswith("lora_"):
        return refusal(f"needs {flag}", "Add that.")
    runners = _old_runners(model)
    if runner in (*runners, *_EXPERIMENTAL_RUNNERS):
        return None
    if runners:
        return refusal("takes no LoRA adapters", f"Give --moe-runner-backend {runners[0]}.")
    if takes_new_lora_backend(model):
        return refusal("takes no LoRA adapters", f"Give {flag}, and no --moe-runner-backend.")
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
