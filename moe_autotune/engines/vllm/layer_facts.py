"""What vLLM's choice of kernel asks of a MoE layer, as the features that its generated rules name."""

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.engines.vllm.deployment import VllmDeployment
from moe_autotune.engines.vllm.experts import ACTIVATION_NAMES
from moe_autotune.engines.vllm.forms import form_of
from moe_autotune.engines.vllm.parallel import ALL_GATHER
from moe_autotune.engines.vllm.rules import Features, nearest_arch, yes_or_no
from moe_autotune.server.families import Quirks
from moe_autotune.server.model import Model, Router

# The values that were asked about, the most usual first. A size counts as the first that divides it, or the last.
SHARD_MULTIPLES = (128, 64, 32, 16)
HIDDEN_MULTIPLES = (512, 256, 128, 64)
EXPERT_COUNTS = (256, 512, 992, 2048, 4096)  # each stands for all counts down to the one before
INT4_GROUPS = (128, 64, 32)

_ONE_SIDED_TOP_K = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)


def layer_features(deployment: VllmDeployment, model: Model, problem: Problem, device: Device) -> Features:
    # Weights that are quantized as they load have no blocks to cut.
    shard = SHARD_MULTIPLES[0] if model.checkpoint.method == "online" else problem.intermediate_size
    return {
        "form": form_of(model),
        "kernel": deployment.moe_backend,
        "arch": nearest_arch(device),
        "layout": _layout(deployment, model, problem, device),
        "sp": yes_or_no(deployment.is_sequence_parallel),
        "eplb": yes_or_no(deployment.enable_eplb),
        "lora": yes_or_no(deployment.enable_lora),
        "invariant": yes_or_no(deployment.enable_deterministic_inference),
        "deep_gemm": {None: "unset", True: "on", False: "off"}[deployment.use_deep_gemm],
        "int4_switch": yes_or_no(deployment.use_flashinfer_int4),
        "mxfp8_input": yes_or_no(deployment.moe_input_quantization == "mxfp8"),
        "qwen3_5": yes_or_no(Quirks(model.family).minds_deep_gemm),
        "activation": _activation(problem, deployment.rules["activations"]),
        "clamp": yes_or_no(problem.activation.limit),
        "router": _router(model),
        "bias": yes_or_no(problem.has_bias),
        "dtype": "bf16" if model.precision.quantized else model.precision.value,
        "group": str(_group(model, problem)),
        "shard": _multiple(shard, SHARD_MULTIPLES),
        "hidden": _multiple(model.hidden_size, HIDDEN_MULTIPLES),
        "experts": str(next((count for count in EXPERT_COUNTS if problem.num_experts <= count), EXPERT_COUNTS[-1])),
    }


def _multiple(size: int, multiples: tuple[int, ...]) -> str:
    return str(next((multiple for multiple in multiples if size % multiple == 0), multiples[-1]))


def _group(model: Model, problem: Problem) -> int:
    if model.precision is not Precision.INT4:
        return INT4_GROUPS[0]
    return model.checkpoint.group_size or problem.format.scale_group


def _layout(deployment: VllmDeployment, model: Model, problem: Problem, device: Device) -> str:
    """Where ranks send each other tokens, the name of the exchange."""
    has_dp = deployment.data_parallel_size > 1
    if exchange := settled_all2all(deployment, model, device):
        return "pcp_ep" if exchange == ALL_GATHER and not has_dp else exchange
    if problem.ep_size > 1:
        return "ep"
    if has_dp or deployment.prefill_context_parallel_size > 1:
        return "dp" if has_dp else "pcp"
    return "tp" if problem.tp_size > 1 else "one"


def _activation(problem: Problem, known: list[str]) -> str:
    activation = problem.activation
    if activation.name == "swiglu" and activation.beta:
        # Only gpt-oss stores its gate and up rows interleaved.
        return "swigluoai" if problem.has_bias else "swigluoai_uninterleave"
    name = ACTIVATION_NAMES.get(activation.name, activation.name)
    return "gelu" if name == "gelu_tanh" and name not in known else name  # as Gemma 4 ran before vLLM had that form


def _router(model: Model) -> str:
    is_deepseek_v4 = model.router is Router.OTHER and model.family.startswith("deepseek_v4")
    return "sqrtsoftplus" if is_deepseek_v4 else model.router.name.lower()


def settled_all2all(deployment: VllmDeployment, model: Model, device: Device) -> str | None:
    """How tokens reach other ranks' experts, with `auto` settled as on a single node."""
    if not deployment.sends_tokens:
        return None
    if deployment.all2all_backend != "auto":
        return deployment.exchange
    checkpoint = model.checkpoint
    is_plain_nvfp4 = model.precision is Precision.NVFP4 and not checkpoint.is_mixed
    is_listed = is_plain_nvfp4 or model.precision is Precision.FP8_BLOCK or not model.precision.quantized
    takes_one_sided = (
        device.family is Family.BLACKWELL
        and is_listed
        and checkpoint.method != "compressed_tensors"
        and model.top_k in _ONE_SIDED_TOP_K
        and deployment.moe_backend == "auto"
        and not (deployment.enable_lora or deployment.enable_elastic_ep or deployment.enable_deterministic_inference)
    )
    return str(deployment.rules["exchange on Blackwell"]) if takes_one_sided else ALL_GATHER
