"""Part 2: how long a cold tune takes, and our kernels beside their rivals and the roofline."""

import shutil
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

from benchmarks.first_gpu.clocks import clocks_text, with_clocks
from benchmarks.first_gpu.context import Context
from benchmarks.first_gpu.vllm_gemms import VllmGemms, load_functions, time_gemms
from benchmarks.kernel_cases import MODELS
from benchmarks.kernel_timed import tuned
from moe_autotune.backends import make_space
from moe_autotune.cache.wins import OUR_BACKEND
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.measure.accuracy import CheckPool
from moe_autotune.measure.roofline import layer_work, measure_roofline
from moe_autotune.measure.routing import Routing
from moe_autotune.selftest import checks
from moe_autotune.selftest.rivals import time_sizes, timed_space
from moe_autotune.selftest.stages import Stage
from moe_autotune.selftest.step import Finding, Step, StepResult
from moe_autotune.tuning.settings import Settings
from moe_autotune.workers.cluster import Cluster, Slot, compiling_slot

_LIMIT_S = 300
_RIVALS = {"vllm_triton": "vLLM's layer", "grouped_mm": "grouped_mm"}
_TUNED, _VLLM_GEMMS = "Ours, tuned", "vLLM's GEMMs alone"


def stages(context: Context) -> list[Stage]:
    first = context.models[0]
    space, cold = make_space(OUR_BACKEND, MODELS[first], context.environment.device), context.folder / "cold"
    serving = partial(checks.served_layer, space.problem, cold, context.device, graphs=True)

    def timed(name: str, check: Callable[[Context, str], Finding], model: str) -> Step:
        skipped = make_space(OUR_BACKEND, MODELS[model], context.environment.device).unsupported()
        watched = partial(with_clocks, partial(check, context, model), context.device)
        return Step(f"{name}: {model}", watched, skipped, _LIMIT_S)

    steps = [
        timed("cold tune", cold_tune, first),
        Step(f"graph replay: {first}", serving),
        Step(f"memory: CUDA itself, {first}", partial(checks.cuda_memory, space, cold, context.device)),
        *(timed("latency", latencies, model) for model in context.models),
    ]
    return [Stage(steps, parallel=False)]


def cluster_of(context: Context) -> Cluster:
    """Without probing the GPU again."""
    slot = Slot(context.device, compile_workers=compiling_slot().compile_workers)
    return Cluster(environment=context.environment, slots=(slot,))


def _settings(context: Context) -> Settings:
    return Settings(effort=context.effort) if context.effort else Settings()


def cold_tune(context: Context, model: str) -> Finding:
    """The whole command, with nothing built or measured before."""
    folder = context.folder / "cold"
    for each in (folder, context.builds):
        shutil.rmtree(each, ignore_errors=True)
    effort = _settings(context).effort
    cap = min(context.sizes[-1], 8192)
    options = [f"--backend={OUR_BACKEND}", f"--tune-max-num-tokens={cap}", f"--effort={effort}", f"--output={folder}"]
    command = [sys.executable, "-m", "moe_autotune", "tune", *_flags(MODELS[model]), *options]
    start_s = time.monotonic()
    context.run_logged("cold-tune", command)
    wall_s = time.monotonic() - start_s
    builds = len(list(context.builds.glob("*/*.cubin")))
    detail = f"{wall_s:.0f} s up to {cap:,} tokens at {effort} effort, with {builds} builds"
    return Finding(detail, {"wall_s": wall_s, "builds": builds})


def _flags(problem: Problem) -> list[str]:
    """The rank's share as a model of its own, but for the experts, which routing needs whole."""
    sizes = ("num_experts", "top_k", "hidden_size", "intermediate_size")
    flags = [f"--{name.replace('_', '-')}={getattr(problem, name)}" for name in sizes]
    layout = [f"--data-parallel-size={problem.ep_size}", "--enable-expert-parallel"] if problem.ep_size > 1 else []
    return [*flags, f"--precision={problem.precision}", *layout]


def latencies(context: Context, model: str) -> Finding:
    problem, device, sizes = MODELS[model], torch.device(context.device), context.sizes
    space = make_space(OUR_BACKEND, problem, context.environment.device)
    cache = tuned(space, sizes, cluster_of(context), context.folder / "tuned", _settings(context))
    timers: dict[str, Callable[[], dict[int, float]]] = {
        _TUNED: partial(time_sizes, space, sizes, context.device, cache),
        "Ours, default": partial(time_sizes, space, sizes, context.device),
    }
    for name, title in _RIVALS.items():
        rival = timed_space(name, problem, context.environment.device)
        if not (rival.unsupported() or rival.unavailable(context.environment.versions)):
            timers[title] = partial(time_sizes, rival, sizes, context.device)
    if context.vllm:
        timers[_VLLM_GEMMS] = partial(_vllm_gemms_us, context, context.vllm, problem)
    latencies_us, left_out = {}, {}
    for title, timer in timers.items():
        try:
            latencies_us[title] = list(timer().values())
        except (MoeAutotuneError, torch.OutOfMemoryError) as error:
            if title.startswith("Ours"):
                raise
            left_out[title] = str(error).partition("\n")[0]  # a rival's fault should not lose the other figures
    roofline = measure_roofline(problem, device)
    latencies_us["Roofline"] = [roofline.latency_us(layer_work(problem, Routing(), n, seed=0)) for n in sizes]
    figures = {"tokens": sizes, "latency_us": latencies_us, "left_out": left_out, "roofline": roofline}
    return Finding(f"timed {len(latencies_us) - 1} contenders at {len(sizes)} sizes", figures)


def _vllm_gemms_us(context: Context, folder: Path, problem: Problem) -> dict[int, float]:
    device = torch.device(context.device)
    weights = synthetic_weights(problem, device)
    pool = CheckPool(problem, weights, first_expert=0, seed=0)
    gemms = VllmGemms(load_functions(folder, context.environment.device), problem, weights)
    return {tokens: time_gemms(gemms, problem, pool, tokens, device) for tokens in context.sizes}


def summary(environment: Environment, results: Iterable[StepResult]) -> str:
    """In Markdown: the timings, and every step that did not pass."""
    versions = environment.versions
    lines = [f"# {environment.device.name}, torch {versions['torch']}, Triton {versions['triton']}"]
    for result in results:
        if result.status != "passed":
            lines += ["", f"{result.name} {'was skipped' if result.status == 'skipped' else 'failed'}: {result.detail}"]
        elif "clocks" in result.figures:
            body = _table(result) if "latency_us" in result.figures else [result.detail]
            lines += ["", f"## {result.name}", "", *body, "", clocks_text(result.figures["clocks"])]
    return "\n".join(lines) + "\n"


def _table(result: StepResult) -> list[str]:
    latencies_us = result.figures["latency_us"]
    rival = next((title for title in (_RIVALS["vllm_triton"], _VLLM_GEMMS) if title in latencies_us), None)
    headings = ["Tokens", *(f"{title}, µs" for title in latencies_us), *([f"Speed over {rival}"] if rival else [])]
    rows = [headings, ["---"] * len(headings)]
    for index, tokens in enumerate(result.figures["tokens"]):
        cells = [f"{each[index]:,.1f}" for each in latencies_us.values()]
        speed = [f"{latencies_us[rival][index] / latencies_us[_TUNED][index]:.2f}x"] if rival else []
        rows.append([f"{tokens:,}", *cells, *speed])
    notes = [f"\n{title} is left out: {reason}" for title, reason in result.figures["left_out"].items()]
    return [*(f"| {' | '.join(row)} |" for row in rows), *notes]
