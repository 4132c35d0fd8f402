"""When SGLang runs the shared expert as one more routed expert (each class's `shared_experts_fusion_disable_reason`).

Fusion adds to the expert count in the name of the Triton table that SGLang looks for.
"""

from typing import TYPE_CHECKING

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.engines.sglang.runners import DEEPSEEK_CLASSES, TRTLLM_RUNNERS, find_runner
from moe_autotune.server.model import Model

if TYPE_CHECKING:
    from moe_autotune.engines.sglang.deployment import SglangDeployment

_APART_RUNNERS = (*TRTLLM_RUNNERS, "flashinfer_cutedsl", "lora_triton", "lora_cutedsl", "lora_marlin")
_APART_EXCHANGES = ("flashinfer_nvlink_one_sided", "flashinfer_megamoe", "deepep_v2")
_DEEPSEEK_BY_DEFAULT = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM", "Dots3NoteForCausalLM")
_WITHOUT_EP = (  # whatever the shared expert's precision
    *("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration", "MiniCPM5ForCausalLM"),
)
_WITHOUT_EP_AT_ONE_PRECISION = (
    *("Glm4MoeLiteForCausalLM", "Glm5NextForConditionalGeneration"),
    *("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
)
_WITH_EP_TOO = ("Qwen3NextForCausalLM", "BailingMoeV3ForCausalLM", "BailingMoeV3VLForConditionalGeneration")


def fuses_shared_experts(deployment: "SglangDeployment", model: Model, device: Device | None) -> bool:
    if deployment.disable_shared_experts_fusion or not model.num_shared_experts:
        return False
    exchange = deployment.exchange
    runner = find_runner(deployment, model, device)
    if runner in _APART_RUNNERS or exchange in _APART_EXCHANGES:
        return False
    name = model.architecture
    is_whole = deployment.moe_ep_size == 1 and not exchange
    if name in _WITHOUT_EP:
        return is_whole
    if model.precision.quantized and not model.checkpoint.quantizes_shared_experts:
        return False
    if name in _WITHOUT_EP_AT_ONE_PRECISION:
        return is_whole and model.num_shared_experts == 1 and not model.checkpoint.is_mixed
    if name in _WITH_EP_TOO:
        return not exchange
    if name == "DeepseekV4ForCausalLM":
        return deployment.enforce_shared_experts_fusion and (deployment.moe_ep_size == 1 or exchange == "deepep")
    if deployment.enforce_shared_experts_fusion:
        return name in (*DEEPSEEK_CLASSES, "DeepseekV2ForCausalLM") or not name
    if name not in _DEEPSEEK_BY_DEFAULT or deployment.overlaps_batches:
        return False
    return is_whole and _deepseek_fuses(model, runner)


def _deepseek_fuses(model: Model, runner: str) -> bool:
    if (model.num_experts, model.num_shared_experts) != (256, 1):
        return False
    is_dequantized_nvfp4 = model.precision is Precision.NVFP4 and runner == "marlin"
    return model.precision is not Precision.INT4 and not is_dequantized_nvfp4
