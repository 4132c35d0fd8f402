"""One of vLLM's experts objects, in our terms."""

from types import SimpleNamespace
from typing import Any

import torch

from moe_autotune.core.environment import current_environment
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.engines.plugin.own_kernels import FLOAT_PRECISIONS
from moe_autotune.engines.plugin.seams import parameter_names
from moe_autotune.engines.vllm.experts import kernel_name, kernel_of_class
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.pieces import HIGH_THROUGHPUT, KernelContext

# The parameters of a modular kernel's two methods.
APPLY_NAMES = (
    *("output", "hidden_states", "w1", "w2", "topk_weights", "topk_ids", "activation", "global_num_experts"),
    *("expert_map", "a1q_scale", "a2_scale", "workspace13", "workspace2", "expert_tokens_meta"),
    "apply_router_weight_on_input",
)
SHAPES_NAMES = ("M", "N", "K", "topk", "global_num_experts", "local_num_experts", "expert_tokens_meta", "activation")

Shape = tuple[int, ...]
Shapes = tuple[Shape, Shape, Shape]  # of workspace13, workspace2 and the output

_ACTIVATIONS = {"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}
_NO_CONSTANTS = SimpleNamespace(alpha=1.0, beta=0.0, clamp_limit=None)
_FOUR_BIT_WEIGHTS = {"nvfp4": Precision.NVFP4, "mxfp4": Precision.MXFP4, "int4": Precision.INT4}


def check_modular(owner: Any) -> None:
    """Raises unless the two methods of that class or object take the parameters that we know."""
    parameter_names(owner.apply, known=("self", *APPLY_NAMES), needed=APPLY_NAMES)
    parameter_names(owner.workspace_shapes, known=("self", *SHAPES_NAMES), needed=SHAPES_NAMES)


def context_of(experts: Any) -> KernelContext:
    config = experts.moe_config
    parallel = config.moe_parallel_config
    tokens_travel = parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"
    return KernelContext(
        kernel=kernel_name(type(experts).__name__),
        exchange=parallel.all2all_backend if tokens_travel else None,
        is_batched=experts.activation_format().name == "BatchedExperts",
        has_lora=config.is_lora_enabled,
    )


def has_gemm2_hook(experts: Any) -> bool:
    """Whether the model takes the second GEMM's rows, which it can from 0.33."""
    return getattr(experts, "post_gemm2_hook", None) is not None


def kernel_of(experts: Any) -> Kernel:
    device = current_environment(experts.moe_config.device).device
    return kernel_of_class(type(experts).__name__, problem_of(experts), device)


def problem_of(experts: Any) -> Problem:
    """Where we have no name for the weights' format, it is given as that of the hidden states."""
    config, quant = experts.moe_config, experts.quant_config
    precision = _precision(experts)
    return Problem(
        num_experts=config.num_experts,
        num_local_experts=config.num_local_experts,
        top_k=config.experts_per_token,
        hidden_size=config.hidden_dim,
        intermediate_size=config.intermediate_size_per_partition,
        precision=precision,
        activation=_activation(experts),
        has_bias=quant.w1_bias is not None,
        per_channel=precision is Precision.FP8 and quant.per_act_token_quant,
        ep_size=config.moe_parallel_config.ep_size,
        tp_size=config.moe_parallel_config.tp_size,
        only_local_tokens=context_of(experts).exchange == HIGH_THROUGHPUT,
    )


def _precision(experts: Any) -> Precision:
    quant = experts.quant_config
    if quant.weight_quant_dtype == torch.float8_e4m3fn:
        return Precision.FP8_BLOCK if quant.block_shape else Precision.FP8
    if quant.weight_quant_dtype in _FOUR_BIT_WEIGHTS:
        return _FOUR_BIT_WEIGHTS[quant.weight_quant_dtype]
    return FLOAT_PRECISIONS[experts.moe_config.in_dtype]


def _activation(experts: Any) -> Activation:
    kind = experts.moe_config.activation
    constants = getattr(experts, "activation_config", _NO_CONSTANTS)  # the TRT-LLM classes keep theirs elsewhere
    if kind.value == "silu":
        return Activation(limit=constants.clamp_limit or None)
    if kind.value in ("swigluoai", "swigluoai_uninterleave"):
        return Activation(alpha=constants.alpha, beta=constants.beta, limit=constants.clamp_limit or None)
    return Activation(_ACTIVATIONS.get(kind.value, kind.value), gated=kind.is_gated)
