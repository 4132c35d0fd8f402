"""Unquantized tensors."""

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored


class FloatCodec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        return {"weight": ((experts, rows, depth), getattr(torch, self.facts.float_dtype))}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight.to(getattr(torch, self.facts.float_dtype))}

    def dequantize(self, stored: Stored) -> Tensor:
        return stored["weight"].float()
