"""The backends. Each has a `Space` that needs no torch, and a `Runner` that is imported on demand."""

import pkgutil
from typing import TYPE_CHECKING

from moe_autotune.backends.space import Space
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.registry import BACKEND_GROUP, Registry
from moe_autotune.engines.layer import LAYER_BACKENDS

if TYPE_CHECKING:
    import torch

    from moe_autotune.backends.runner import Runner

_OURS = {
    "cpu": f"{__name__}.cpu.space:CpuSpace",
    "triton": f"{__name__}.triton.space:TritonSpace",
    "flashinfer_cutlass": f"{__name__}.flashinfer_cutlass.space:CutlassSpace",
    "vllm_triton": "moe_autotune.engines.vllm.triton.space:VllmTritonSpace",
    "sglang_triton": "moe_autotune.engines.sglang.triton.space:SglangTritonSpace",
}
# `tune` picks among these by itself, so no list of backends shows them.
_LAYERS = {name: f"moe_autotune.engines.layer.space:{name}" for name in LAYER_BACKENDS}
BACKENDS: Registry[Space] = Registry("backend", BACKEND_GROUP, Space, _OURS, _LAYERS)  # type: ignore[type-abstract]


def space_class(backend: str) -> type[Space]:
    return BACKENDS[backend]


def make_space(backend: str, problem: Problem, device: Device) -> Space:
    return space_class(backend)(problem, device)


def make_runner(space: Space, device: "torch.device") -> "Runner":
    runner_class = pkgutil.resolve_name(space.runner)
    return runner_class(space, device)
