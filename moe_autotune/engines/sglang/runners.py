"""SGLang's default MoE runner. It goes by the names of model classes, and so must we."""

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.server.kernel import AUTO, Refusal
from moe_autotune.server.model import Model

REMOVE_RUNNER = "Remove --moe-runner-backend."
TRTLLM_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm")

DEEPSEEK_CLASSES = (
    *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "KimiK25ForConditionalGeneration", "GlmMoeDsaForCausalLM"),
    *("MistralLarge3ForCausalLM", "MistralLarge4ForCausalLM", "PixtralForConditionalGeneration"),
    *("Glm5NextForConditionalGeneration", "Dots3NoteForCausalLM", "HYV4ForCausalLM"),
)
QWEN_CLASSES = (
    *("Qwen3MoeForCausalLM", "Qwen3VLMoeForConditionalGeneration", "Qwen3NextForCausalLM"),
    *("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM", "Qwen4ExpForConditionalGeneration"),
)
_DEEP_GEMM_A2A = ("deepep", "mooncake", "nixl")
_RUNNER_OF_A2A = {"deepep_v2": "deep_gemm", "pplx": "deep_gemm", "flashinfer_megamoe": "flashinfer_megamoe"}


def find_runner(requested: str, a2a: str, model: Model, device: Device | None) -> str:
    """The runner's name under that --moe-runner-backend and --moe-a2a-backend. Without a GPU, as on Hopper."""
    if requested != AUTO:
        return requested
    if a2a in _RUNNER_OF_A2A:
        return _RUNNER_OF_A2A[a2a]
    if a2a in _DEEP_GEMM_A2A and _takes_deep_gemm(model):
        return "deep_gemm"
    family = device.family if device and device.is_gpu else Family.HOPPER
    if model.precision is Precision.NVFP4:
        return _for_nvfp4(model, family)
    if model.precision is Precision.MXFP4:
        return _for_mxfp4(model, family)
    if family is Family.BLACKWELL and a2a == "none" and _prefers_trtllm(model):
        return "flashinfer_trtllm"
    if model.precision is Precision.INT4:
        return "triton" if family is Family.BLACKWELL and _is_triton_int4(model) else "marlin"
    is_nemotron = model.architecture.startswith("NemotronH") and model.checkpoint.method in ("", "modelopt")
    if is_nemotron and family.value >= Family.ADA.value:
        return "flashinfer_cutlass"
    return "triton"


def _takes_deep_gemm(model: Model) -> bool:
    """Beside DeepEP and its like."""
    facts, name = model.precision.facts, model.architecture
    is_own_fp8 = facts.is_fp8 and model.checkpoint.method not in ("compressed_tensors", "modelopt")
    picks_it = name.startswith(("DeepseekV4", "MiniMaxM3", "Ergo")) and model.precision is not Precision.NVFP4
    return facts.block_scaled or is_own_fp8 or picks_it


def _is_triton_int4(model: Model) -> bool:
    checkpoint = model.checkpoint
    is_compressed = checkpoint.method in ("", "compressed_tensors")
    return is_compressed and not checkpoint.has_zero_points and checkpoint.group_size in (None, 32, 128)


def _for_nvfp4(model: Model, family: Family) -> str:
    if family is Family.RTX_BLACKWELL and not model.checkpoint.weights_only:
        return "flashinfer_cutlass"
    if family is not Family.BLACKWELL or model.checkpoint.weights_only:
        return "marlin"
    routes_apart = model.architecture.startswith(("MiniMaxM2", "MiniMaxM3", "DeepseekV4"))
    return "flashinfer_trtllm_routed" if routes_apart else "flashinfer_trtllm"


def _for_mxfp4(model: Model, family: Family) -> str:
    if family is Family.BLACKWELL:
        return "flashinfer_mxfp4"
    if model.architecture == "DeepseekV4ForCausalLM" and family.value >= Family.HOPPER.value:
        return "flashinfer_mxfp4"
    if model.architecture == "GptOssForCausalLM" and family is not Family.HOPPER:
        return "flashinfer_mxfp4" if family is Family.RTX_BLACKWELL else "triton"
    return "marlin"


def _prefers_trtllm(model: Model) -> bool:
    """On data-centre Blackwell, for precisions other than FP4."""
    name, method = model.architecture, model.checkpoint.method
    is_fp8 = model.precision.facts.is_fp8 and method != "compressed_tensors"
    is_plain = not model.precision.quantized
    if name in DEEPSEEK_CLASSES:
        is_kimi_int4 = model.precision is Precision.INT4 and model.checkpoint.group_size in (None, 32)
        return is_plain or is_fp8 or is_kimi_int4
    if name in QWEN_CLASSES:
        return is_plain or (is_fp8 and method != "modelopt")
    if name.startswith("NemotronH"):
        return is_plain or method == "modelopt"
    if name.startswith(("Llama4", "MiMoV2")):
        return is_fp8
    return is_plain and name in ("Glm4MoeForCausalLM", "Cohere2MoeForCausalLM")


def runner_refusal(runner: str, objection: str, fix: str = "") -> Refusal:
    """`objection` follows the runner's name."""
    return Refusal(f"SGLang's {runner} runner {objection}.", fix, blames_kernel_flag=fix == REMOVE_RUNNER)
