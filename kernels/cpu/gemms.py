"""Four ways to multiply expert-sorted rows [R, K] by each expert's weight [e, N, K], into a contiguous out [R, N].

Expert i owns rows `starts[i]` to `starts[i + 1]`. `scratch` is float32.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_autotune.kernels.cpu.native import build_grouped_gemm


def expert_slices(starts: Tensor) -> Iterator[tuple[int, slice]]:
    return ((expert, slice(low, high)) for expert, (low, high) in enumerate(pairwise(starts.tolist())) if high > low)


def loop(rows: Tensor, weight: Tensor, starts: Tensor, out: Tensor, scratch: Tensor) -> None:
    for expert, own in expert_slices(starts):
        torch.mm(rows[own], weight[expert].T, out=out[own])


def grouped_mm(rows: Tensor, weight: Tensor, starts: Tensor, out: Tensor, scratch: Tensor) -> None:
    out.copy_(F.grouped_mm(rows, weight.transpose(1, 2), offs=starts[1:].int()))


def upcast(rows: Tensor, weight: Tensor, starts: Tensor, out: Tensor, scratch: Tensor) -> None:
    """Float32 products, which are several times faster on processors without 16-bit arithmetic."""
    width, depth = weight.shape[1:]
    wide_weight, rest = scratch[: width * depth].view(width, depth), scratch[width * depth :]
    most = len(rest) // (width + depth)
    wide_rows, wide_out = rest[: most * depth].view(most, depth), rest[-most * width :].view(most, width)
    for expert, own in expert_slices(starts):
        wide_weight.copy_(weight[expert])
        for part, result in zip(rows[own].split(most), out[own].split(most), strict=True):
            count = len(part)
            result.copy_(torch.mm(wide_rows[:count].copy_(part), wide_weight.T, out=wide_out[:count]))


def native(rows: Tensor, weight: Tensor, starts: Tensor, out: Tensor, scratch: Tensor) -> None:
    """Our C kernel, for bf16."""
    if not weight.is_contiguous():
        return loop(rows, weight, starts, out, scratch)
    operands = rows.data_ptr(), rows.stride(0), weight.data_ptr(), out.data_ptr(), starts.data_ptr()
    return build_grouped_gemm()(*operands, *weight.shape, torch.get_num_threads())


GEMMS = {gemm.__name__: gemm for gemm in (loop, grouped_mm, upcast, native)}
