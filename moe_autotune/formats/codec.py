"""What a number format does with tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_autotune.formats.format import Format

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

    def round_input(self, values: Tensor, input_scale: Tensor | None) -> Tensor:
        """Float32 [rows, K] as the GEMM sees it. Each row is rounded on its own."""
        return values

    def calibrated_scale(self, input_amax: float) -> float:
        """The `input_scale` for inputs of up to that size. Only for layouts that have one."""
        raise NotImplementedError
