"""How each engine calls `cutlass_fused_moe` for a problem."""

import itertools
from typing import NamedTuple

from moe_autotune.backends.flashinfer_cutlass.call import (
    ACTIVATION_TYPES,
    ENGINE_ACTIVATION_TYPES,
    has_mixed_input,
    operands_of,
    precision_flags,
)
from moe_autotune.backends.flashinfer_cutlass.padding import (
    least_padded,
    padded,
    tactics_carry_over,
)
from moe_autotune.backends.flashinfer_cutlass.space import CutlassSpace
from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem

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


class Caller(NamedTuple):
    """The habits of whoever makes the call. The defaults allow for any program that calls FlashInfer itself."""

    pads_fully: bool = True  # whether it may pad as we do
    pads_least: bool = True  # whether it may pad only as far as the kernel needs
    knows_tanh_gelu: bool = True
    always_quantizes_input: bool = False  # said of NVFP4


def call_forms(problem: Problem, caller: Caller, device: Device | None = None) -> list[CallForm]:
    """The forms that the call may take on that GPU, or on any. No GPU runs both of MXFP4's."""
    kernels = [padded(problem)] if caller.pads_fully else []
    if caller.pads_least and tactics_carry_over(problem) and least_padded(problem) not in kernels:
        kernels.append(least_padded(problem))
    mixes = [False, True] if problem.precision is Precision.MXFP4 else [False]
    if device is not None:
        mixes = [has_mixed_input(problem.precision, device)]
    forms = []
    for kernel, mixed in itertools.product(kernels, mixes):
        forms += _padded_call_forms(kernel, caller, mixed)
    return forms


def _padded_call_forms(kernel: Problem, caller: Caller, mixed: bool) -> list[CallForm]:
    operands = operands_of(kernel.precision, mixed=mixed)
    experts, hidden, per_item = kernel.num_local_experts, kernel.hidden_size, operands.weights_per_item
    activation_types = ACTIVATION_TYPES if caller.knows_tanh_gelu else ENGINE_ACTIVATION_TYPES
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
        **precision_flags(kernel.precision, mixed=mixed),
    )
    if kernel.precision is not Precision.NVFP4:
        return [form]
    # The GEMMs, and so the ids, are the same whoever quantizes the input.
    quantized = form._replace(input_dtype="uint8", input_width=hidden // 2)
    return [quantized] if caller.always_quantizes_input else [form, quantized]
