"""FP8 tensors with scales for each block."""

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.kernel_rounding import Inputs
from moe_autotune.core.formats.rounding import (
    E4M3_MAX,
    group_amax,
    next_power_of_two,
    round_groups_through_e4m3,
    spread,
    to_e4m3,
)
from moe_autotune.core.units import ceil_div


def refined_scales(scale: Tensor, block: tuple[int, int], rows: int, depth: int) -> Tensor:
    """Scales [experts, rows / 128, K / 128] repeated onto smaller blocks, as the engines do for a TP shard."""
    for dim, size, width in ((1, rows, block[0]), (2, depth, block[1])):
        scale = spread(scale, FP8_BLOCK // width, ceil_div(size, width), dim)
    return scale.contiguous()


class Fp8BlockCodec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        blocks = experts, ceil_div(rows, FP8_BLOCK), ceil_div(depth, FP8_BLOCK)
        return {"weight": ((experts, rows, depth), torch.float8_e4m3fn), "scale": (blocks, torch.float32)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return self._stored(weight, self._least_scale(weight))

    def synthesize(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """Scales are powers of two, so that requantizing changes no real value."""
        scale = next_power_of_two(self._least_scale(weight))
        # Most blocks would now have the same scale, and one read from the wrong place would not show.
        spare_bits = torch.randint(6, scale.shape, generator=generator, device=scale.device)
        return self._stored(weight, scale * 2**spare_bits)

    def requantize(self, stored: Stored) -> Stored:
        weight = self.dequantize(stored)
        return self._stored(weight, next_power_of_two(self._least_scale(weight)))

    def dequantize(self, stored: Stored) -> Tensor:
        weight = stored["weight"]
        return weight.float() * self._per_weight(stored["scale"].float(), *weight.shape)

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        return round_groups_through_e4m3(values, FP8_BLOCK)

    def round_input_as(self, inputs: Inputs, values: Tensor) -> Tensor:
        if inputs is Inputs.POWER_OF_TWO:
            return round_groups_through_e4m3(values, FP8_BLOCK, power_of_two=True)
        return super().round_input_as(inputs, values)

    def _least_scale(self, weight: Tensor) -> Tensor:
        by_row = group_amax(weight, FP8_BLOCK)
        return group_amax(by_row.T, FP8_BLOCK).T / E4M3_MAX

    def _stored(self, weight: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return {"weight": to_e4m3(weight / self._per_weight(scale, *weight.shape)), "scale": scale}

    def _per_weight(self, scale: Tensor, rows: int, depth: int) -> Tensor:
        along_rows = spread(scale, FP8_BLOCK, depth)
        return spread(along_rows, FP8_BLOCK, rows, dim=0)
