"""FP8 tensors with scales for each block."""

import torch
from torch import Tensor

from moe_autotune.formats.codec import Codec, Layout, Stored
from moe_autotune.formats.fp8_block import FP8_BLOCK
from moe_autotune.formats.rounding import E4M3_MAX, group_amax, round_groups_through_e4m3, spread, to_e4m3
from moe_autotune.units import ceil_div


class Fp8BlockCodec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        blocks = experts, ceil_div(rows, FP8_BLOCK), ceil_div(depth, FP8_BLOCK)
        return {"weight": ((experts, rows, depth), torch.float8_e4m3fn), "scale": (blocks, torch.float32)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        by_row = group_amax(weight, FP8_BLOCK)
        scale = group_amax(by_row.T, FP8_BLOCK).T / E4M3_MAX
        return {"weight": to_e4m3(weight / self._per_weight(scale, *weight.shape)), "scale": scale}

    def dequantize(self, stored: Stored) -> Tensor:
        weight = stored["weight"]
        return weight.float() * self._per_weight(stored["scale"].float(), *weight.shape)

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        return round_groups_through_e4m3(values, FP8_BLOCK)

    def _per_weight(self, scale: Tensor, rows: int, depth: int) -> Tensor:
        along_rows = spread(scale, FP8_BLOCK, depth)
        return spread(along_rows, FP8_BLOCK, rows, dim=0)
