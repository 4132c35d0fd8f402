"""The backends. Each is a folder with a torch-free `space.py` and a `runner.py` that is imported on demand."""

import importlib
from typing import TYPE_CHECKING

from moe_autotune.backends.space import Space
from moe_autotune.device import Device
from moe_autotune.errors import InputError, suggestion
from moe_autotune.problem import Problem

if TYPE_CHECKING:
    import torch

    from moe_autotune.backends.runner import Runner

# Each backend's folder, and the prefix of its two classes.
_CLASS_PREFIXES = {
    "cpu": "Cpu",
    "triton": "Triton",
    "flashinfer_cutlass": "Cutlass",
    "vllm_triton": "VllmTriton",
    "sglang_triton": "SglangTriton",
}
BACKENDS = tuple(_CLASS_PREFIXES)


def space_class(backend: str) -> type[Space]:
    if backend not in BACKENDS:
        raise InputError(f"Unknown backend {backend!r:.60}. {suggestion(backend, BACKENDS)}")
    return getattr(importlib.import_module(f"{__name__}.{backend}.space"), f"{_CLASS_PREFIXES[backend]}Space")


def make_space(backend: str, problem: Problem, device: Device) -> Space:
    return space_class(backend)(problem, device)


def make_runner(space: Space, device: "torch.device") -> "Runner":
    module = importlib.import_module(f"{__name__}.{space.name}.runner")
    return getattr(module, f"{_CLASS_PREFIXES[space.name]}Runner")(space, device)
