"""FP8 tensors with scales for each tensor or channel."""

import torch
from torch import Tensor

from moe_autotune.core.formats.codec import Codec, Layout, Stored
from moe_autotune.core.formats.rounding import (
    E4M3_MAX,
    group_amax,
    round_groups_through_e4m3,
    round_through_e4m3,
    to_e4m3,
)


class Fp8Codec(Codec):
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        weight = (experts, rows, depth), torch.float8_e4m3fn
        if self.per_channel:
            return {"weight": weight, "scale": ((experts, rows), torch.float32)}
        return {"weight": weight, "scale": ((experts,), torch.float32), "input_scale": ((), torch.float32)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        largest = group_amax(weight, weight.shape[1])[:, 0] if self.per_channel else weight.abs().amax()
        scale = largest / E4M3_MAX
        return {"weight": to_e4m3(weight / scale[..., None]), "scale": scale}

    def dequantize(self, stored: Stored) -> Tensor:
        return stored["weight"].float() * stored["scale"].float()[..., None]

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        if input_scale is None:
            return round_groups_through_e4m3(values, values.shape[-1])
        return round_through_e4m3(values, input_scale)

    def calibrated_scale(self, input_amax: float) -> float:
        return input_amax / E4M3_MAX
