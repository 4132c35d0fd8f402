"""What one call of the layer works on, and the launches that it is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.triton.activation import ActivationSpec
from moe_autotune.kernels.triton.overlap import NEVER_WAITS, WAITS_FIRST, WAITS_LATE
from moe_autotune.kernels.triton.routing import RouteOrder
from moe_autotune.kernels.triton.schedule import Step
from moe_autotune.kernels.triton.scratch import Scratch
from triton import next_power_of_2

Weights = Mapping[str, torch.Tensor]  # as `ExpertWeights.tensors` names them


class Launch(NamedTuple):
    """A `Step` with the grid and the arguments of one call."""

    kernel: Any
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # constants included
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # for each thread to use, if not as few as ptxas likes


class Scaled(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None
    scale_strides: tuple[int, int] = (0, 0)  # from row to row, and from group to group


class Call(NamedTuple):
    weights: Weights
    ids: tuple[torch.Tensor, int]  # and the 32-bit words in each
    route_weights: tuple[torch.Tensor, int]  # and the bytes in each
    scratch: Scratch[Any]
    row_routes: torch.Tensor  # the route of each row
    route_rows: torch.Tensor | None  # the inverse, where results lie by row
    tokens: int
    num_routes: int
    first_expert: int
    pdl: bool
    late_waiters: set[str]

    def when_to_wait(self, step: Step) -> int | None:
        """The kernels' `wait` argument."""
        if not step.can_wait:
            return None
        if step.name in self.late_waiters:
            return WAITS_LATE.value
        return (WAITS_FIRST if self.pdl else NEVER_WAITS).value


def scaling_of(problem: Problem) -> str:
    """What shares a scale: none, tensor, channel or block."""
    if problem.precision is Precision.FP8:
        return "channel" if problem.per_channel else "tensor"
    return "block" if problem.format.block_scaled else "none"


def route_order(problem: Problem, step: Step) -> RouteOrder:
    experts = problem.num_local_experts
    return RouteOrder(problem.top_k, experts, next_power_of_2(experts), step.sorted_rows)


def activation_of(problem: Problem) -> ActivationSpec:
    activation = problem.activation
    return ActivationSpec(activation.name, activation.alpha, activation.beta, activation.limit or 0.0)
