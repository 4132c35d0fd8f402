"""SGLang's default MoE runner. Its arguments settle one for some model classes, and otherwise the layer picks."""

from typing import TYPE_CHECKING

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.server.kernel import AUTO, UNKNOWN, Refusal
from moe_autotune.server.model import Model

if TYPE_CHECKING:
    from moe_autotune.engines.sglang.deployment import SglangDeployment

REMOVE_RUNNER = "Remove --moe-runner-backend."
NEW_LORA_BACKEND = "triton_v2"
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
_DEEP_GEMM_EXCHANGES = ("deepep", "mooncake", "nixl")
_RUNNER_OF_EXCHANGE = {"deepep_v2": "deep_gemm", "pplx": "deep_gemm", "flashinfer_megamoe": "flashinfer_megamoe"}


def find_runner(deployment: "SglangDeployment", model: Model, device: Device | None) -> str:
    """The runner's name, or `UNKNOWN` where an older release's is not known. Without a GPU, as on Hopper."""
    if deployment.moe_backend != AUTO:
        return deployment.moe_backend
    may_adapt = deployment.lora_backend == NEW_LORA_BACKEND and deployment.adapts_experts is not False
    if may_adapt and takes_new_lora_backend(model):
        return "lora_marlin" if model.precision.quantized else "lora_cutedsl"
    exchange, is_recent = deployment.exchange, deployment.rules.is_recent
    if exchange in _RUNNER_OF_EXCHANGE:
        return _RUNNER_OF_EXCHANGE[exchange]
    takes_deep_gemm = model.precision.facts.block_scaled or (is_recent and _came_to_deep_gemm(model))
    if exchange in _DEEP_GEMM_EXCHANGES and takes_deep_gemm:
        return "deep_gemm"
    family = device.family if device and device.is_gpu else Family.HOPPER
    settled = _settled(deployment, model, device, family)
    if settled and settled != AUTO:
        return settled
    if is_recent or (settled == AUTO and not exchange and _has_always_picked_alike(model, family)):
        return _by_layer(model, family, has_own_rules=deployment.rules.asked_class(model) is None)
    return UNKNOWN


def takes_new_lora_backend(model: Model) -> bool:
    """As its `family_of_config`."""
    is_modelopt_fp8 = model.precision.facts.is_fp8 and model.checkpoint.method == "modelopt"
    return not (model.precision is Precision.INT4 or is_modelopt_fp8 or model.family == "gpt_oss")


def _has_always_picked_alike(model: Model, family: Family) -> bool:
    """Whether older layers make the same of `auto` as the newest do."""
    if model.precision is Precision.MXFP4:
        return model.checkpoint.method == "mxfp4"
    return not model.precision.facts.is_four_bit or family.value < Family.BLACKWELL.value


def _settled(deployment: "SglangDeployment", model: Model, device: Device | None, family: Family) -> str | None:
    """As `Rules.settled_runner`, with the flags that it was not asked with."""
    name = deployment.rules.settled_runner(model, device)
    if model.checkpoint.weights_only and model.precision is Precision.NVFP4:
        return None
    if name == "flashinfer_trtllm" and deployment.exchange:
        return AUTO
    if name == "triton_kernel" and (deployment.moe_ep_size > 1 or deployment.quantization):
        return AUTO
    is_named_fp8 = deployment.quantization in ("fp8", "modelopt_fp8") and model.architecture.startswith("Llama4")
    if is_named_fp8 and family is Family.BLACKWELL:
        return "flashinfer_trtllm"
    remaps_experts = deployment.enable_eplb or deployment.num_redundant_experts
    if name == "flashinfer_trtllm" and remaps_experts and model.architecture.startswith("NemotronH"):
        return "flashinfer_trtllm_routed" if deployment.rules.is_recent else None
    return name


def _by_layer(model: Model, family: Family, *, has_own_rules: bool) -> str:
    """What each quantization method makes of `auto`."""
    if model.precision is Precision.NVFP4:
        return _for_nvfp4(model, family)
    if model.precision is Precision.MXFP4 and has_own_rules:  # such classes pick a runner that keeps four bits
        return "flashinfer_mxfp4" if family is Family.BLACKWELL else "marlin"
    if model.precision is Precision.INT4:
        return "triton" if family is Family.BLACKWELL and _is_triton_int4(model) else "marlin"
    return "triton"


def _came_to_deep_gemm(model: Model) -> bool:
    """Beside DeepEP and its like, where block FP8 has always gone to it."""
    facts, name = model.precision.facts, model.architecture
    is_own_fp8 = facts.is_fp8 and model.checkpoint.method not in ("compressed_tensors", "modelopt")
    picks_it = name.startswith(("DeepseekV4", "MiniMaxM3", "Ergo")) and model.precision is not Precision.NVFP4
    return is_own_fp8 or picks_it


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


def runner_refusal(runner: str, objection: str, fix: str = "") -> Refusal:
    """`objection` follows the runner's name."""
    return Refusal(f"SGLang's {runner} runner {objection}.", fix, blames_kernel_flag=fix == REMOVE_RUNNER)
