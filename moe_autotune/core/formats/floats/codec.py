"""Unquantized tensors."""

from typing import ClassVar

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored


class _FloatCodec(Codec):
    dtype: ClassVar[torch.dtype]

    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        return {"weight": ((experts, rows, depth), self.dtype)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight.to(self.dtype)}

    def dequantize(self, stored: Stored) -> Tensor:
        return stored["weight"].float()


class Bf16Codec(_FloatCodec):
    dtype = torch.bfloat16


class Fp16Codec(_FloatCodec):
    dtype = torch.float16


class Fp32Codec(_FloatCodec):
    dtype = torch.float32
