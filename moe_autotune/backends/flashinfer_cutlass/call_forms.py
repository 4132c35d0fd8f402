"""How each engine calls `cutlass_fused_moe` for a problem."""

from typing import NamedTuple

from moe_autotune.backends.flashinfer_cutlass.call import (
    ACTIVATION_TYPES,
    ENGINE_ACTIVATION_TYPES,
    OPERANDS,
    precision_flags,
)
from moe_autotune.backends.flashinfer_cutlass.padding import (
    least_padded,
    padded,
    sglang_refusal,
    tactics_carry_over,
    vllm_refusal,
)
from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.formats import Precision
from moe_autotune.problem import Problem

BACKEND = CutlassSpace.name


class CallForm(NamedTuple):
    """What stays the same over all of a layer's calls, on every rank. Shapes are as stored."""

    input_dtype: str
    input_width: int
    weight_dtype: str
    output_dtype: str
    fc1_shape: tuple[int, ...]
    fc2_shape: tuple[int, ...]
    has_bias: bool
    top_k: int
    tp_size: int
    ep_size: int
    activation_type: int
    use_deepseek_fp8_block_scale: bool
    use_w4_group_scaling: bool
    use_mxfp8_act_scaling: bool


def call_forms(problem: Problem, engine: str) -> list[CallForm]:
    """The forms that the engine's call may take."""
    kernels = [] if engine == "sglang" else [padded(problem)]
    if engine != "vllm" and tactics_carry_over(problem) and least_padded(problem) not in kernels:
        kernels.append(least_padded(problem))
    return [form for kernel in kernels for form in _padded_call_forms(kernel, engine)]


def _padded_call_forms(kernel: Problem, engine: str) -> list[CallForm]:
    operands = OPERANDS[kernel.precision]
    experts, hidden, per_item = kernel.num_local_experts, kernel.hidden_size, operands.weights_per_item
    activation_types = ACTIVATION_TYPES if engine == "flashinfer" else ENGINE_ACTIVATION_TYPES
    form = CallForm(
        input_dtype=operands.input_dtype,
        input_width=hidden,
        weight_dtype=operands.weight_dtype,
        output_dtype=operands.output_dtype,
        fc1_shape=(experts, kernel.up_size, hidden // per_item),
        fc2_shape=(experts, hidden, kernel.intermediate_size // per_item),
        has_bias=kernel.has_bias,
        top_k=kernel.top_k,
        tp_size=kernel.tp_size,
        ep_size=kernel.ep_size,
        activation_type=activation_types[kernel.activation.name],
        **precision_flags(kernel.precision),
    )
    if kernel.precision is not Precision.NVFP4:
        return [form]
    # The GEMMs, and so the ids, are the same whoever quantizes the input. vLLM always does; SGLang may.
    quantized = form._replace(input_dtype="uint8", input_width=hidden // 2)
    return [quantized] if engine == "vllm" else [form, quantized]


def engine_refusal(problem: Problem, engine: str) -> str | None:
    """Why that engine never makes this problem's call, or None."""
    if engine == "vllm" and (reason := vllm_refusal(problem)):
        return f"vLLM cannot run {problem} with FlashInfer CUTLASS: {reason}"
    if engine == "sglang" and (reason := sglang_refusal(problem)):
        return f"SGLang's FlashInfer CUTLASS runner cannot take results for {problem}: {reason}"
    return None
