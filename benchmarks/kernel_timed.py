"""Times our Triton kernels beside every kernel of the engine, `grouped_mm` and the measured roofline.

    python benchmarks/kernel_timed.py [--models qwen3-30b-a3b] [--tokens 1 4096] [--engine sglang]

Every backend is first tuned at these sizes, with equal effort and routing; the same command resumes.
The engine's layers include its router, so the router's time is added to a kernel without one.
What is not installed is left out. With `--device cpu`, the CPU backend takes the place of ours.
"""

import argparse
import dataclasses
import functools
import json
import pkgutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.kernel_cases import MODELS, add_case_options
from moe_autotune import TacticCache
from moe_autotune.backends import BACKENDS
from moe_autotune.backends.space import Space
from moe_autotune.cache.wins import OUR_BACKEND
from moe_autotune.cli.progress import shown_progress
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import to_record
from moe_autotune.engines.layer.space import LAYER_BACKENDS
from moe_autotune.kernels.weights import hidden_dtype
from moe_autotune.measure.roofline import layer_work, measure_roofline
from moe_autotune.measure.routing import Routing
from moe_autotune.measure.timing import make_stopwatch
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.selftest.rivals import RIVALS, time_sizes, timed_space
from moe_autotune.tuning.layer_setup import accepted_layers
from moe_autotune.tuning.settings import EFFORTS, Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.workers.cluster import Cluster, local_cluster

Latencies = dict[str, dict[int, float]]  # in microseconds, by contender and then by tokens

ROUTERS = {
    "vllm": "vllm.model_executor.layers.fused_moe.router.fused_topk_router:fused_topk",
    "sglang": "sglang.srt.layers.moe.topk:fused_topk",
}
ENGINES_TUNED = ("vllm_triton", "flashinfer_cutlass")  # the rivals that are an engine's kernels
ROUTER_SAMPLES = 20


def tuned(space: Space, sizes: Sequence[int], cluster: Cluster, folder: Path, settings: Settings) -> TacticCache:
    plan = dataclasses.replace(plan_buckets(space, sizes[-1], sizes[-1], budget_bytes=2**62), buckets=tuple(sizes))
    with shown_progress() as progress:
        outcome = Tuner(cluster, folder, progress).run([Task(space, plan)], settings)
    for reason in outcome.dropped.values():
        raise MoeAutotuneError(reason)
    return next(iter(outcome.caches.values()))


def measure(
    problem: Problem, names: Sequence[str], sizes: Sequence[int], cluster: Cluster, folder: Path, settings: Settings
) -> tuple[Latencies, dict[str, str]]:
    """The latencies, and why each missing contender has none."""
    device, routing = torch.device(cluster.slots[0].device), settings.routing
    latencies: Latencies = {}
    skipped = {}
    for name in names:
        try:
            space = timed_space(name, problem, cluster.environment.device)
            if reason := space.unsupported() or space.unavailable(cluster.environment.versions):
                raise MoeAutotuneError(reason)
            cache = tuned(space, sizes, cluster, folder, settings) if name in BACKENDS else None
            latencies[name] = time_sizes(space, sizes, str(device), cache, routing)
        except (MoeAutotuneError, RuntimeError) as error:  # one contender's fault should not lose the others' figures
            skipped[name] = str(error).partition("\n")[0]
        torch.cuda.empty_cache()  # for the tuner's worker
    roofline = measure_roofline(problem, device)
    latencies["roofline"] = {n: roofline.latency_us(layer_work(problem, routing, n, seed=0)) for n in sizes}
    return latencies, skipped


def measure_layers(
    engine: str, problem: Problem, sizes: Sequence[int], cluster: Cluster, folder: Path, settings: Settings
) -> tuple[Latencies, dict[str, str]]:
    """As `measure`, for the engine's own layer with each kernel that it accepts, and for its router alone."""
    if not (cluster.environment.device.is_gpu and engine in cluster.environment.versions):
        return {}, {f"{engine}'s own layer": f"needs a GPU and {engine}"}
    latencies: Latencies = {}
    skipped = {}
    for space in accepted_layers(engine, problem, cluster.environment.device):
        try:
            winners = tuned(space, sizes, cluster, folder, settings).backends[space.name].winners
            if len(winners) < len(sizes):
                raise MoeAutotuneError(f"it runs only up to {winners[-1].tokens:,} tokens")
            latencies[space.name] = {winner.tokens: winner.latency_us for winner in winners}
        except MoeAutotuneError as error:
            skipped[space.name] = str(error).partition("\n")[0]
    device = torch.device(cluster.slots[0].device)
    latencies["router"] = {tokens: router_us(engine, problem, tokens, device) for tokens in sizes}
    return latencies, skipped


def router_us(engine: str, problem: Problem, tokens: int, device: torch.device) -> float:
    route = pkgutil.resolve_name(ROUTERS[engine])
    logits = torch.randn(tokens, problem.num_experts, dtype=hidden_dtype(problem), device=device)
    call = functools.partial(route, logits, logits, problem.top_k, True)  # it reads only the first's rows and device
    call()
    stopwatch = make_stopwatch(device)
    replay = stopwatch.capture(call)
    return statistics.median(stopwatch.time_us(replay) for _ in range(ROUTER_SAMPLES))


def speeds_over_fastest(latencies: Latencies, ours: str) -> list[float]:
    """At each size: the time of the engine's fastest kernel over ours, each with a router."""
    speeds = []
    for tokens, routing_us in latencies["router"].items() if {ours, "router"} <= latencies.keys() else ():
        times_us = [each[tokens] for name, each in latencies.items() if name in LAYER_BACKENDS]
        times_us += [latencies[name][tokens] + routing_us for name in ENGINES_TUNED if name in latencies]
        if times_us:
            speeds.append(min(times_us) / (latencies[ours][tokens] + routing_us))
    return speeds


def summary(results: Sequence[Latencies], ours: str) -> list[str]:
    """Each other contender's time over ours, and ours over the roofline, in the cases that both ran."""
    lines = []
    for name in (*RIVALS, "roofline"):
        shared = [each for each in results if name in each and ours in each]
        if ratios := [each[name][tokens] / us for each in shared for tokens, us in each[ours].items()]:
            mean, worst = statistics.geometric_mean(ratios), min(ratios)
            if name == "roofline":
                lines.append(f"Time over the roofline: geometric mean {1 / mean:.2f}x, worst {1 / worst:.2f}x")
            else:
                lines.append(f"Speed over {name}: geometric mean {mean:.2f}x, worst {worst:.2f}x, {len(ratios)} cases")
    if speeds := [speed for each in results for speed in speeds_over_fastest(each, ours)]:
        mean, worst = statistics.geometric_mean(speeds), min(speeds)
        lines.append(f"Speed over the engine's fastest kernel: geometric mean {mean:.2f}x, worst {worst:.2f}x")
    return lines


def run(options: argparse.Namespace) -> bool:
    cluster, sizes = local_cluster(options.device), sorted(set(options.tokens))
    settings = Settings(effort=options.effort, routing=Routing(options.power_law))
    ours, results = OUR_BACKEND if options.device == "cuda" else "cpu", {}
    print(f"{cluster.environment.device.name}, {settings.routing} routing, median microseconds")
    for note in cluster.notes:
        print(note)
    if options.device == "cuda":  # one that the tuner kept; graphs and events go to the current device
        torch.cuda.set_device(cluster.slots[0].device)
    for model in options.models:
        shared = sizes, cluster, options.output / "caches", settings
        latencies, skipped = measure(MODELS[model], (ours, *RIVALS), *shared)
        if options.engine != "none":
            layers, layers_skipped = measure_layers(options.engine, MODELS[model], *shared)
            latencies, skipped = latencies | layers, skipped | layers_skipped
        print(f"\n{model}: {MODELS[model]}\n\n| Tokens |", " | ".join(latencies), "|")
        print("|---" * (len(latencies) + 1) + "|")
        for tokens in sizes:
            print(f"| {tokens} |", " | ".join(f"{each[tokens]:,.1f}" for each in latencies.values()), "|")
        print(*(f"\n{name} is left out: {reason}" for name, reason in skipped.items()), sep="")
        results[model] = latencies
        record = {"environment": to_record(cluster.environment), **settings.described(), "latency_us": results}
        write_atomically(options.output / "latencies.json", json.dumps(record, indent=2))
    print("", *summary(list(results.values()), ours), sep="\n")
    return all(ours in latencies for latencies in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_case_options(parser, tokens=[1, 16, 256, 4096, 16384])
    parser.add_argument("-o", "--output", type=Path, default=Path("tuned/kernel_timed"), help="for caches and results")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--engine", choices=(*ROUTERS, "none"), default="vllm", help="whose kernels to time")
    parser.add_argument("--effort", choices=EFFORTS, default="standard")
    parser.add_argument("--power-law", type=float, metavar="EXPONENT", help="skew the routing, which is else balanced")
    try:
        sys.exit(0 if run(parser.parse_args()) else 1)
    except MoeAutotuneError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
