"""The small floating-point types, and scales over groups of values, in plain PyTorch."""

import torch
import torch.nn.functional as F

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


def round_through_e4m3(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return to_e4m3(values / scale).float() * scale


def round_groups_through_e4m3(values: torch.Tensor, group: int, *, power_of_two: bool = False) -> torch.Tensor:
    """With a scale for each run of `group`, found from the values themselves."""
    scales = group_amax(values, group) / E4M3_MAX
    if power_of_two:
        scales = next_power_of_two(scales)
    return round_through_e4m3(values, spread(scales, group, values.shape[-1]))


def next_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    """For positive float32. It works on the bits, since a GPU's `log2` and `exp2` need not be exact."""
    mantissa_mask = 2**23 - 1
    return ((scales.view(torch.int32) + mantissa_mask) & ~mantissa_mask).view(torch.float32)
