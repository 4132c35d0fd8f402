"""What a number format does with tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_autotune.core.errors import InputError
from moe_autotune.core.formats.format import Format
from moe_autotune.core.formats.kernel_rounding import Inputs

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and type, by its name in a `Projection`
Stored = Mapping[str, Tensor]  # one expert's part of those tensors


@dataclass(frozen=True)
class Codec(ABC):
    facts: Format
    per_channel: bool = False

    @abstractmethod
    def layout(self, experts: int, rows: int, depth: int) -> Layout:
        """The weight and the scales of one GEMM."""

    @abstractmethod
    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """One expert's float32 [rows, K] as it is stored."""

    @abstractmethod
    def dequantize(self, stored: Stored) -> Tensor:
        """One expert's real values, float32 [rows, K]."""

    def synthesize(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """As `quantize`, but free to choose scales that make a kernel easier to check."""
        return self.quantize(weight)

    def requantize(self, stored: Stored) -> Stored:
        """With power-of-two scales, as DeepGEMM wants them."""
        raise InputError("Only block FP8 weights are requantized.")

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        """Float32 [rows, K] as the GEMM sees it. Each row is rounded on its own."""
        return values

    def round_input_as(self, inputs: Inputs, values: Tensor) -> Tensor:
        """As `round_input`, for a kernel that quantizes otherwise than the format says."""
        raise InputError(f"No kernel takes {inputs.value} with weights of this format.")

    def calibrated_scale(self, input_amax: float) -> float:
        """The `input_scale` for inputs of up to that size. Only for layouts that have one."""
        raise NotImplementedError
