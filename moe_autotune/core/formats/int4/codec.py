"""Symmetric int4 as compressed-tensors stores it: eight values to an int32, the first in the lowest nibble."""

import torch
from torch import Tensor

from moe_autotune.core.errors import InputError
from moe_autotune.core.formats.codec import Codec, Layout, Stored
from moe_autotune.core.formats.rounding import group_amax, spread
from moe_autotune.core.units import ceil_div

ZERO_POINT = 8  # the nibble that means zero
NIBBLES_PER_WORD = 8


class Int4Codec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        words = ceil_div(depth, NIBBLES_PER_WORD)
        groups = ceil_div(depth, self._group_size(depth))
        return {"weight": ((experts, rows, words), torch.int32), "scale": ((experts, rows, groups), torch.bfloat16)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        depth = weight.shape[-1]
        if depth % NIBBLES_PER_WORD:
            raise InputError(f"int4 weights need rows of a multiple of {NIBBLES_PER_WORD} values, not of {depth}.")
        group_size = self._group_size(depth)
        scale = (group_amax(weight, group_size) / 7.5).bfloat16()
        steps = weight / spread(scale.float(), group_size, depth)
        nibbles = steps.round_().add_(ZERO_POINT).clamp_(0, 15)
        return {"weight": pack_nibbles(nibbles), "scale": scale}

    def dequantize(self, stored: Stored) -> Tensor:
        steps = unpack_nibbles(stored["weight"]).float().sub_(ZERO_POINT)
        depth = steps.shape[-1]
        return steps.mul_(spread(stored["scale"].float(), self._group_size(depth), depth))

    def _group_size(self, depth: int) -> int:
        return self.facts.scale_group or depth


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """[..., K] whole numbers from 0 to 15, to int32 [..., K/8]."""
    narrow = nibbles.to(torch.uint8)
    pairs = narrow[..., 0::2] | (narrow[..., 1::2] << 4)
    return pairs.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)


def unpack_nibbles(words: Tensor) -> Tensor:
    """int32 [..., K/8] to uint8 [..., K]."""
    pairs = words.flatten().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).view(*words.shape[:-1], -1)
