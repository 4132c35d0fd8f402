"""Which steps a device gets, in what order."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moe_autotune.backends import make_space
from moe_autotune.backends.space import Space
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.selftest import checks
from moe_autotune.selftest.rivals import RIVALS, timed_space
from moe_autotune.selftest.step import Step
from moe_autotune.tuning.layer_setup import accepted_layers

_NO_GPU = "needs a CUDA device"
_CUTLASS = "flashinfer_cutlass"
_GPU_PRECISIONS = (Precision.BF16, Precision.FP16, Precision.FP8, Precision.FP8_BLOCK, Precision.NVFP4, Precision.MXFP4)


class _Case(NamedTuple):
    name: str
    problem: Problem
    sizes: tuple[int, ...]
    tuning_s: float


_CPU_CASES = (
    _Case("Granite 3.0 1B", Problem(num_experts=32, top_k=8, hidden_size=1024, intermediate_size=512), (1, 8, 32), 30),
)
_DEEPSEEK = Problem(
    num_experts=256, top_k=8, hidden_size=7168, intermediate_size=2048, precision=Precision.FP8_BLOCK, ep_size=8
)
_GPU_CASES = (
    _Case(
        "Qwen3-30B-A3B", Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768), (1, 64, 4096), 70
    ),
    _Case("DeepSeek-V3 EP8", _DEEPSEEK, (1, 64, 4096), 50),
)


class Stage(NamedTuple):
    steps: list[Step]
    parallel: bool  # nothing in it is timed


def plan_stages(environment: Environment, device: str, folder: Path) -> list[Stage]:
    """Ours come first and FlashInfer's last, so that its first build can use up only the time that is left."""
    on_gpu = device != "cpu"
    own = "triton" if on_gpu else "cpu"
    cases = _GPU_CASES if on_gpu else _CPU_CASES
    kernels = [Step("kernels: cpu", checks.cpu_kernels), *_triton_steps(environment, device)]
    checked = (own, *(engine.triton_backend for engine in ENGINES.values()))
    memory = [step for name in checked for step in _memory_steps(name, environment, device)]
    timed = [step for case in cases for step in _tuning_steps(case, own, environment, device, folder)]
    rivals = [_rival_step(name, case, environment, device) for name in RIVALS if name != _CUTLASS for case in cases]
    layers = [space for engine in ENGINES for space in _layers(engine, environment)]
    engine_steps = [_layer_step(space, device) for space in layers if not space.uses_flashinfer]
    flashinfer = [
        *_memory_steps(_CUTLASS, environment, device),
        *(_rival_step(_CUTLASS, case, environment, device) for case in cases),
        *(_layer_step(space, device) for space in layers if space.uses_flashinfer),
    ]
    building = [dataclasses.replace(step, limit_s=float("inf"), builds_library=True) for step in flashinfer]
    return [
        Stage(kernels + memory, parallel=True),
        Stage(timed + rivals, parallel=False),
        Stage(engine_steps, parallel=True),
        Stage(building, parallel=False),
    ]


def _triton_steps(environment: Environment, device: str) -> Iterator[Step]:
    missing = None if "triton" in environment.versions else "needs triton, which is not installed"
    if device == "cpu" or missing:
        yield Step("kernels: triton", partial(checks.triton_kernels, (), device), missing or _NO_GPU)
        for arch in (80, 90, 100):
            gpu = Device(name=f"sm_{arch}", arch=arch, sm_count=128)
            yield Step(f"compile: triton for sm_{arch}", partial(checks.triton_compiles, gpu), missing)
        return
    from moe_autotune.backends.triton.features import feature_cases, looping_case

    for case in feature_cases(environment.device):
        forms = [form for form in (case, looping_case(case)) if not form.skipped]
        yield Step(f"kernels: triton, {case.name}", partial(checks.triton_kernels, forms, device), case.skipped)


def _memory_steps(backend: str, environment: Environment, device: str) -> Iterator[Step]:
    for precision in _GPU_PRECISIONS if device != "cpu" else (Precision.BF16,):
        space = make_space(backend, dataclasses.replace(checks.SMALL, precision=precision), environment.device)
        skipped = _obstacle(space, environment)
        yield Step(f"memory: {backend}, {precision}", partial(checks.backend_memory, space, device), skipped)


def _layers(engine: str, environment: Environment) -> Iterator[LayerSpace]:
    if environment.device.is_gpu and engine in environment.versions:
        for precision in (*_GPU_PRECISIONS, Precision.INT4):
            problem = dataclasses.replace(checks.SMALL, precision=precision)
            yield from accepted_layers(engine, problem, environment.device)


def _layer_step(space: LayerSpace, device: str) -> Step:
    name = f"engine: {space.engine}, {space.kernel}, {space.problem.precision}"
    check = partial(checks.backend_memory, space, device)
    return Step(name, check, space.unsupported(), limit_s=space.build_allowance_s(), builds_library=True)


def _tuning_steps(case: _Case, backend: str, environment: Environment, device: str, folder: Path) -> Iterator[Step]:
    space = make_space(backend, case.problem, environment.device)
    skipped = _obstacle(space, environment)
    tune = partial(checks.tune, case.problem, backend, case.sizes[-1], case.tuning_s, folder, device)
    yield Step(f"tune: {backend}, {case.name}", tune, skipped, limit_s=case.tuning_s + 90)
    if device != "cpu":  # here, where steps run one at a time, because it reads the whole GPU's free memory
        yield Step(f"memory: CUDA itself, {case.name}", partial(checks.cuda_memory, space, folder, device), skipped)
    layer = partial(checks.served_layer, case.problem, folder, device)
    yield Step(f"layer: {case.name}", partial(layer, graphs=False), skipped)
    yield Step(f"graph replay: {case.name}", partial(layer, graphs=True), _NO_GPU if device == "cpu" else skipped)
    timing = partial(checks.latency, space, case.sizes, folder, device)
    yield Step(f"latency: {backend}, {case.name}", timing, skipped)


def _rival_step(name: str, case: _Case, environment: Environment, device: str) -> Step:
    space = timed_space(name, case.problem, environment.device)
    timing = partial(checks.latency, space, case.sizes, None, device)
    return Step(f"latency: {name}, {case.name}", timing, _obstacle(space, environment))


def _obstacle(space: Space, environment: Environment) -> str | None:
    return space.unsupported() or space.unavailable(environment.versions)
