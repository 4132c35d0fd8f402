"""Quantizing hidden states, for the precisions whose kernels leave that to the caller.

Results and large temporaries go to buffers that the caller owns, and nothing here waits for the device.
"""

import math

import torch

from moe_autotune.core.formats.rounding import E4M3_MAX, E8M0_BIAS

_BF16_MANTISSA_BITS = 7
_MX_GROUP = 32


def shaped(buffer: torch.Tensor, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """The start of a byte buffer as a tensor."""
    return buffer[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def quantize_fp8(hidden: torch.Tensor, scale: torch.Tensor, out: torch.Tensor, scratch: torch.Tensor) -> None:
    """bf16 [T, H] to e4m3 under one scale. `scratch` has four bytes per value."""
    values = shaped(scratch, torch.float32, *hidden.shape)
    torch.div(hidden, scale.view(1), out=values)  # a scale with no dimension would leave the arithmetic in bf16
    out.copy_(values.clamp_(-E4M3_MAX, E4M3_MAX))


def quantize_mxfp8(hidden: torch.Tensor, out: torch.Tensor, exponents: torch.Tensor, scratch: torch.Tensor) -> None:
    """bf16 [T, H] to e4m3, with uint8 `exponents` [T, H/32], not swizzled. `scratch` has two bytes per value."""
    groups = hidden.unflatten(1, (-1, _MX_GROUP))
    bits = torch.linalg.vector_norm(groups, math.inf, dim=2).view(torch.int16)
    # ceil(log2(amax / 448)) exactly: 448 is 1.75 * 2^8, and adding 31 carries out of any mantissa above 1.75.
    biased = bits.add_(31).bitwise_right_shift_(_BF16_MANTISSA_BITS).sub_(8).clamp_(min=0)
    exponents.copy_(biased)
    inverse = (2 * E8M0_BIAS - biased).bitwise_left_shift_(_BF16_MANTISSA_BITS).view(torch.bfloat16)
    values = shaped(scratch, torch.bfloat16, *groups.shape)
    out.copy_(torch.mul(groups, inverse[..., None], out=values).flatten(1))
