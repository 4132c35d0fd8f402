"""The number formats in plain PyTorch: quantizing and dequantizing weights, and what GEMM inputs lose."""

import torch
import torch.nn.functional as F

from moe_autotune.kernels.weights import DTYPES, FP4_GROUPS, Projection
from moe_autotune.problem import FP8_BLOCK, Precision, Problem

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E8M0_BIAS = 127
SMALLEST_AMAX = 1e-10  # keeps the scale of an all-zero group above zero
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    """Saturating, as the hardware's conversion is; torch alone would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def round_to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """The nearest FP4 value, ties to even, saturating."""
    size = values.abs().clamp(max=E2M1_MAX)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((size / step).round() * step).copysign(values)


def pack_e2m1(values: torch.Tensor) -> torch.Tensor:
    """[..., K] floats to [..., K/2] bytes, the first of each pair in the low nibble."""
    rounded = round_to_e2m1(values)
    codes = torch.bucketize(rounded.abs(), values.new_tensor(_E2M1_VALUES), out_int32=True) + 8 * (rounded < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """[..., K/2] bytes to [..., K] float32."""
    table = torch.tensor([*_E2M1_VALUES, *(-value for value in _E2M1_VALUES)], device=packed.device)
    return table[torch.stack((packed & 15, packed >> 4), -1).flatten(-2).int()]


def group_amax(values: torch.Tensor, group: int) -> torch.Tensor:
    """[..., K] to the largest magnitude in each run of `group`; the last run may be short."""
    padded = F.pad(values.abs(), (0, -values.shape[-1] % group))
    return padded.unflatten(-1, (-1, group)).amax(-1).clamp(min=SMALLEST_AMAX)


def spread(scales: torch.Tensor, group: int, size: int, dim: int = -1) -> torch.Tensor:
    """One scale per group to one per value."""
    return scales.repeat_interleave(group, dim).narrow(dim, 0, size)


def quantize_weight(problem: Problem, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """One expert's float32 [rows, K] as its slice of a `Projection`'s weight and weight scales."""
    precision, (rows, depth) = problem.precision, weight.shape
    if precision in DTYPES:
        return {"weight": weight.to(DTYPES[precision])}
    if precision is Precision.FP8:
        scale = (group_amax(weight, depth)[:, 0] if problem.per_channel else weight.abs().amax()) / E4M3_MAX
        return {"weight": to_e4m3(weight / scale[..., None]), "scale": scale}
    if precision is Precision.FP8_BLOCK:
        scale = group_amax(group_amax(weight, FP8_BLOCK).T, FP8_BLOCK).T / E4M3_MAX
        return {"weight": to_e4m3(weight / spread(spread(scale, FP8_BLOCK, depth), FP8_BLOCK, rows, 0)), "scale": scale}
    group = FP4_GROUPS[precision]
    wanted = group_amax(weight, group) / E2M1_MAX
    if precision is Precision.MXFP4:
        exponent = wanted.log2().ceil()
        packed = pack_e2m1(weight / spread(exponent.exp2(), group, depth))
        return {"weight": packed, "scale": (exponent + E8M0_BIAS).to(torch.uint8)}
    global_scale = wanted.amax() / E4M3_MAX
    scale = to_e4m3(wanted / global_scale)
    packed = pack_e2m1((weight / spread(scale.float() * global_scale, group, depth)).nan_to_num())
    return {"weight": packed, "scale": scale, "global_scale": global_scale}


def dequantize_weight(problem: Problem, projection: Projection, expert: int) -> torch.Tensor:
    """One local expert's real values, float32 [rows, K]."""
    precision, stored = problem.precision, projection.weight[expert]
    if projection.scale is None:
        return stored.float()
    scale = projection.scale[expert].float()
    if precision is Precision.FP8:
        return stored.float() * scale[..., None]
    if precision is Precision.FP8_BLOCK:
        rows, depth = stored.shape
        return stored.float() * spread(spread(scale, FP8_BLOCK, depth), FP8_BLOCK, rows, 0)
    scale = (scale - E8M0_BIAS).exp2() if projection.global_scale is None else scale * projection.global_scale[expert]
    values = unpack_e2m1(stored)
    return values * spread(scale, FP4_GROUPS[precision], values.shape[-1])


def round_input(problem: Problem, projection: Projection, values: torch.Tensor) -> torch.Tensor:
    """Float32 [rows, K] as a quantized GEMM sees it. Each row is rounded on its own.

    FP8 takes the calibrated scale, or with per-channel weights a scale per row; block FP8 a scale per 128
    values; NVFP4 an e4m3 scale per 16 under the calibrated one; MXFP4 takes MXFP8, a power of two per 32.
    """
    precision, depth = problem.precision, values.shape[-1]
    if not precision.quantized:
        return values
    if precision is Precision.NVFP4:
        assert projection.input_scale is not None
        stored = to_e4m3(group_amax(values, 16) / E2M1_MAX / projection.input_scale)
        scale = spread(stored.float() * projection.input_scale, 16, depth)
        return round_to_e2m1((values / scale).nan_to_num()) * scale
    if projection.input_scale is not None:
        scale = projection.input_scale
    elif precision is Precision.MXFP4:
        scale = spread((group_amax(values, 32) / E4M3_MAX).log2().ceil().exp2(), 32, depth)
    else:
        group = FP8_BLOCK if precision is Precision.FP8_BLOCK else depth
        scale = spread(group_amax(values, group) / E4M3_MAX, group, depth)
    return to_e4m3(values / scale).float() * scale
