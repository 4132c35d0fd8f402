"""A problem's weights and GEMM inputs, through its format's codec."""

import torch

from moe_autotune.kernels.weights import Projection, codec_of
from moe_autotune.problem import Problem

_PER_EXPERT = ("weight", "scale", "global_scale")


def quantize_weight(problem: Problem, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """One expert's float32 [rows, K] as its slice of a `Projection`'s weight and weight scales."""
    return codec_of(problem).quantize(weight)


def dequantize_weight(problem: Problem, projection: Projection, expert: int) -> torch.Tensor:
    """One local expert's real values, float32 [rows, K]."""
    stored = {name: tensor[expert] for name, tensor in projection.tensors().items() if name in _PER_EXPERT}
    return codec_of(problem).dequantize(stored)


def round_input(problem: Problem, projection: Projection, values: torch.Tensor) -> torch.Tensor:
    """Float32 [rows, K] as a quantized GEMM sees it. Each row is rounded on its own."""
    return codec_of(problem).round_input(values, projection.input_scale)
