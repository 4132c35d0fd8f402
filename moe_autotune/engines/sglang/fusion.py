"""When SGLang runs the shared expert as one more routed expert (each class's `shared_experts_fusion_disable_reason`).

Fusion adds to the expert count in the name of the Triton table that SGLang looks for.
"""

from dataclasses import dataclass

from moe_autotune.core.formats import Precision
from moe_autotune.engines.sglang.runners import DEEPSEEK_CLASSES, TRTLLM_RUNNERS
from moe_autotune.server.model import Model

_APART_RUNNERS = (*TRTLLM_RUNNERS, "flashinfer_cutedsl", "lora_triton", "lora_cutedsl", "lora_marlin")
_APART_A2A = ("flashinfer_nvlink_one_sided", "flashinfer_megamoe", "deepep_v2")
_DEEPSEEK_BY_DEFAULT = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM", "Dots3NoteForCausalLM")
_WITHOUT_EP = (  # whatever the shared expert's precision
    *("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration", "MiniCPM5ForCausalLM"),
)
_WITHOUT_EP_AT_ONE_PRECISION = (
    *("Glm4MoeLiteForCausalLM", "Glm5NextForConditionalGeneration"),
    *("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
)
_WITH_EP_TOO = ("Qwen3NextForCausalLM", "BailingMoeV3ForCausalLM", "BailingMoeV3VLForConditionalGeneration")


@dataclass(frozen=True, kw_only=True)
class Serving:
    """The settings that bear on fusion."""

    runner: str
    a2a: str
    ep_size: int
    is_enforced: bool
    overlaps_batches: bool


def fuses_shared_experts(model: Model, serving: Serving) -> bool:
    """Without --disable-shared-experts-fusion."""
    if not model.num_shared_experts or serving.runner in _APART_RUNNERS or serving.a2a in _APART_A2A:
        return False
    name = model.architecture
    is_whole = serving.ep_size == 1 and serving.a2a == "none"
    if name in _WITHOUT_EP:
        return is_whole
    if model.precision.quantized and not model.checkpoint.quantizes_shared_experts:
        return False
    if name in _WITHOUT_EP_AT_ONE_PRECISION:
        return is_whole and model.num_shared_experts == 1 and not model.checkpoint.is_mixed
    if name in _WITH_EP_TOO:
        return serving.a2a == "none"
    if name == "DeepseekV4ForCausalLM":
        return serving.is_enforced and (serving.ep_size == 1 or serving.a2a == "deepep")
    if serving.is_enforced:
        return name in (*DEEPSEEK_CLASSES, "DeepseekV2ForCausalLM") or not name
    return name in _DEEPSEEK_BY_DEFAULT and is_whole and _deepseek_fuses(model, serving)


def _deepseek_fuses(model: Model, serving: Serving) -> bool:
    if (model.num_experts, model.num_shared_experts) != (256, 1) or serving.overlaps_batches:
        return False
    is_dequantized_nvfp4 = model.precision is Precision.NVFP4 and serving.runner == "marlin"
    return model.precision is not Precision.INT4 and not is_dequantized_nvfp4
