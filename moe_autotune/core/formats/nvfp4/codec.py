"""NVFP4 tensors, two values to a byte with the first in the low nibble."""

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored
from moe_autotune.core.formats.rounding import (
    E2M1_MAX,
    E4M3_MAX,
    group_amax,
    pack_e2m1,
    round_to_e2m1,
    spread,
    to_e4m3,
    unpack_e2m1,
)
from moe_autotune.core.units import ceil_div


class Nvfp4Codec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        groups = ceil_div(depth, self.facts.scale_group)
        return {
            "weight": ((experts, rows, depth // 2), torch.uint8),
            "scale": ((experts, rows, groups), torch.float8_e4m3fn),
            "global_scale": ((experts,), torch.float32),
            "input_scale": ((), torch.float32),
        }

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        wanted = group_amax(weight, self.facts.scale_group) / E2M1_MAX
        global_scale = wanted.amax() / E4M3_MAX
        scale = to_e4m3(wanted / global_scale)
        scaled = weight / self._per_value(scale, global_scale, weight.shape[-1])
        return {"weight": pack_e2m1(scaled.nan_to_num()), "scale": scale, "global_scale": global_scale}

    def dequantize(self, stored: Stored) -> Tensor:
        values = unpack_e2m1(stored["weight"])
        return values * self._per_value(stored["scale"], stored["global_scale"], values.shape[-1])

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        assert input_scale is not None
        wanted = group_amax(values, self.facts.scale_group) / E2M1_MAX
        scale = self._per_value(to_e4m3(wanted / input_scale), input_scale, values.shape[-1])
        return round_to_e2m1((values / scale).nan_to_num()) * scale

    def calibrated_scale(self, input_amax: float) -> float:
        return input_amax / (E4M3_MAX * E2M1_MAX)

    def _per_value(self, scale: Tensor, global_scale: Tensor, depth: int) -> Tensor:
        return spread(scale.float() * global_scale, self.facts.scale_group, depth)
