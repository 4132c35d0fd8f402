"""A problem's weights and GEMM inputs, through its format's codec."""

import torch

from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Inputs, Rounding
from moe_autotune.core.formats.rounding import round_groups_through_e4m3
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.weights import Projection, codec_of

_PER_EXPERT = ("weight", "scale", "global_scale")


def dequantize_weight(
    problem: Problem, projection: Projection, expert: int, rounding: Rounding = DEFAULT_ROUNDING
) -> torch.Tensor:
    """One local expert's real values, float32 [rows, K]."""
    codec = codec_of(problem)
    stored = {name: tensor[expert] for name, tensor in projection.tensors().items() if name in _PER_EXPERT}
    if rounding.requantizes_weights:
        return codec.dequantize(codec.requantize(stored))
    return codec.dequantize(stored)


def round_input(
    problem: Problem, projection: Projection, values: torch.Tensor, rounding: Rounding = DEFAULT_ROUNDING
) -> torch.Tensor:
    """Float32 [rows, K] as a quantized GEMM sees it. Each row is rounded on its own."""
    if rounding.inputs is Inputs.UNQUANTIZED:
        return values
    if rounding.inputs is Inputs.PER_TOKEN:
        return round_groups_through_e4m3(values, values.shape[-1])
    if rounding.input_blocks:
        power_of_two = rounding.inputs is Inputs.POWER_OF_TWO
        return round_groups_through_e4m3(values, rounding.input_blocks[0], power_of_two=power_of_two)
    codec = codec_of(problem)
    if rounding.inputs is Inputs.OF_FORMAT:
        return codec.round_input(values, projection.input_scale)
    return codec.round_input_as(rounding.inputs, values)
