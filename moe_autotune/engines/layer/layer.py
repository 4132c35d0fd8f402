"""What the runner needs of an engine's MoE layer."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_autotune.engines.layer.questions import Answer, Question
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.kernels.weights import ExpertWeights


class EngineLayer(ABC):
    """The first rank's routed experts, behind a softmax router. Building one makes the engine choose its kernel."""

    experts: Any  # the engine's module
    chosen_class: str  # known once it is built
    ran_class: str  # in the last call. Some classes hand certain batches to another.
    workspace_bytes = 0  # what the last call took from a buffer that the engine keeps between calls

    @abstractmethod
    def __init__(self, space: LayerSpace, device: torch.device) -> None:
        """Raises `UnavailableError` if the engine refuses it."""

    @classmethod
    @abstractmethod
    def answer(cls, question: Question, device: torch.device) -> Answer:
        """The engine's choice for the layer as the server has it. Raises as building one does."""

    @property
    @abstractmethod
    def uses_e8m0(self) -> bool:
        """Whether the engine rounds FP8 block scales to powers of two, for DeepGEMM."""

    @abstractmethod
    def load(self, weights: ExpertWeights) -> None:
        """Through the engine's loader. The weights are not kept."""

    @abstractmethod
    def finish_loading(self) -> None:
        """Have the engine rearrange the weights for its kernel."""

    @abstractmethod
    def forward(self, hidden: Tensor, logits: Tensor) -> Tensor:
        """This rank's partial sum, perhaps with padding after each row. It may overwrite `hidden`."""


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Both engines build and load a model under its own type."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
