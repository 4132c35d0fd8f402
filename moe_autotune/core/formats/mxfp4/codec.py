"""MXFP4 tensors, two values to a byte with the first in the low nibble, and scales as biased exponents."""

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored
from moe_autotune.core.formats.kernel_rounding import Inputs
from moe_autotune.core.formats.rounding import (
    E2M1_MAX,
    E4M3_MAX,
    E8M0_BIAS,
    group_amax,
    pack_e2m1,
    round_through_e4m3,
    round_to_e2m1,
    spread,
    unpack_e2m1,
)
from moe_autotune.core.units import ceil_div


class Mxfp4Codec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        groups = ceil_div(depth, self.facts.scale_group)
        return {"weight": ((experts, rows, depth // 2), torch.uint8), "scale": ((experts, rows, groups), torch.uint8)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        exponents = self._exponents(weight, E2M1_MAX)
        scaled = weight / self._per_value(exponents, weight.shape[-1])
        return {"weight": pack_e2m1(scaled), "scale": (exponents + E8M0_BIAS).to(torch.uint8)}

    def dequantize(self, stored: Stored) -> Tensor:
        values = unpack_e2m1(stored["weight"])
        return values * self._per_value(stored["scale"].float() - E8M0_BIAS, values.shape[-1])

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        exponents = self._exponents(values, E4M3_MAX)
        return round_through_e4m3(values, self._per_value(exponents, values.shape[-1]))

    def round_input_as(self, inputs: Inputs, values: Tensor) -> Tensor:
        if inputs is not Inputs.MXFP4:
            return super().round_input_as(inputs, values)
        # vLLM's quantizer lets a value of up to 7 saturate at 6 before it doubles the scale.
        wanted = group_amax(values, self.facts.scale_group) / 7
        scale = self._per_value(wanted.frexp().exponent.float(), values.shape[-1])
        return round_to_e2m1(values / scale) * scale

    def _exponents(self, values: Tensor, largest_stored: float) -> Tensor:
        wanted = group_amax(values, self.facts.scale_group) / largest_stored
        return wanted.log2().ceil()

    def _per_value(self, exponents: Tensor, depth: int) -> Tensor:
        return spread(exponents.exp2(), self.facts.scale_group, depth)
