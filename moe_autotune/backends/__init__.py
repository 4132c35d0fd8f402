"""The backends. Each has a `Space` that needs no torch, and a `Runner` that is imported on demand."""

import difflib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from moe_autotune.backends.space import Backend, Space
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.registry import BACKEND_GROUP, Registry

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
# Those that lists show. `tune` picks among the engines' layers by itself.
BACKENDS: Registry[Space] = Registry("backend", BACKEND_GROUP, Space, _OURS)  # type: ignore[type-abstract]


def find_backend(name: str) -> Backend:
    layer = None if name in _OURS else _layer_backends().get(name)
    return layer or BACKENDS[name]


def every_backend() -> list[str]:
    return [*BACKENDS, *_layer_backends()]


def backend_choices(word: object) -> list[str]:
    """The names that a user's word may mean. An error lists the engines' layers only if it is close to one."""
    is_close = difflib.get_close_matches(str(word)[:100].lower(), _layer_backends(), cutoff=0.8)
    return every_backend() if is_close else list(BACKENDS)


def make_space(backend: str, problem: Problem, device: Device) -> Space:
    return find_backend(backend)(problem, device)


def make_runner(space: Space, device: "torch.device") -> "Runner":
    runner_class = pkgutil.resolve_name(space.runner)
    return runner_class(space, device)


def _layer_backends() -> Mapping[str, Backend]:
    return pkgutil.resolve_name("moe_autotune.engines.layer.space:LAYER_BACKENDS")
