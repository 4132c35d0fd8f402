"""The checks. Each runs in a process of its own, and raises if what it finds is wrong."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.space import Space
from moe_autotune.cache import TacticCache
from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.device import Device
from moe_autotune.core.environment import current_environment, describe_device
from moe_autotune.core.errors import CacheError, MoeAutotuneError, UnavailableError
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.records import from_record
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import MIB, format_bytes, format_latency
from moe_autotune.engines.layer.space import CLASS, LayerSpace
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import Batch
from moe_autotune.measure.accuracy import CheckPool
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.roofline import layer_work, measure_roofline
from moe_autotune.measure.routing import Routing
from moe_autotune.measure.timing import make_stopwatch
from moe_autotune.measure.trial import Trial, WrongResultError
from moe_autotune.planning.fit.buckets import plan_buckets, tuning_bytes
from moe_autotune.planning.fit.budget import CUDA_ALLOWANCE_BYTES, usable_for_tuning
from moe_autotune.runtime import TunedMoE
from moe_autotune.selftest.rivals import time_sizes
from moe_autotune.selftest.step import Finding
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Task
from moe_autotune.tuning.tuner import Tuner
from moe_autotune.workers.cluster import local_cluster

if TYPE_CHECKING:  # it imports Triton, which a machine without a GPU may lack
    from moe_autotune.backends.triton.features import FeatureCase

SMALL = Problem(num_experts=16, top_k=4, hidden_size=512, intermediate_size=256, ep_size=2)
_ACTIVATIONS = (
    Activation(),
    Activation(alpha=1.702, beta=1.0, limit=1.5),
    Activation("geglu"),
    Activation("geglu_tanh"),
    Activation("relu2", gated=False),
)
_MEMORY_TOKENS = 600
_REPLAYS = 20


def cpu_kernels() -> Finding:
    """Every CPU tactic, in every precision and activation."""
    device, count = torch.device("cpu"), 0
    for precision, activation in itertools.product((Precision.BF16, Precision.FP16, Precision.FP32), _ACTIVATIONS):
        problem = dataclasses.replace(
            SMALL, precision=precision, activation=activation, has_bias=activation.has_constants
        )
        runner = make_runner(make_space("cpu", problem, describe_device(device)), device)
        runner.prepare()
        weights, batch = synthetic_weights(problem), synthetic_batch(problem, 19)
        workspace = torch.empty(runner.workspace_bytes(19), dtype=torch.uint8)
        for tactic in runner.space.listing(19):
            if not runner.missing_tool(tactic):
                out, count = torch.full_like(batch.hidden, torch.nan), count + 1
                runner.run(tactic, runner.pack(weights), batch, out, workspace, 0)
                if reason := mismatch(problem, out, reference_moe(problem, weights, batch)):
                    raise WrongResultError(f"{tactic}, {precision}, {activation}: {reason}")
    return Finding(f"{count} cases match the reference")


def triton_kernels(cases: Sequence["FeatureCase"], device: str, replays: int = _REPLAYS) -> Finding:
    from moe_autotune.backends.triton.features import check_case

    for case in cases:
        if reason := check_case(case, torch.device(device), replays):
            raise WrongResultError(f"at {case.tokens:,} tokens and {reason}")
    sizes = ", ".join(str(case.tokens) for case in cases)
    return Finding(f"right at {sizes} tokens, with the same bits in {replays} replays")


def triton_compiles(gpu: Device) -> Finding:
    space = make_space("triton", SMALL, gpu)
    compiled = make_runner(space, torch.device("meta")).compile(space.default(512), 512)
    if compiled.shared_bytes > gpu.shared_bytes or compiled.spill_bytes:
        raise MoeAutotuneError(f"the default tactic does not fit: {compiled}")
    return Finding(f"{compiled.registers} registers, no spills; compiled only, not run", dataclasses.asdict(compiled))


def backend_memory(space: Space, device: str) -> Finding:
    """The default tactic's results, as the tuner checks a winner's, and its memory against the plan's figures."""
    meter = Meter(Workload(space, _MEMORY_TOKENS, Routing(), seed=0), device)
    default = meter.candidates(_MEMORY_TOKENS).default
    meter.screen(default, _MEMORY_TOKENS, best_us=None)
    early_bytes = torch.cuda.max_memory_reserved(device) if device != "cpu" else 0  # `verify` resets the peak
    meter.verify(meter.candidates(1).default, (1,))
    sizes = {"workspace": (space.scratch_bytes(_MEMORY_TOKENS), meter.verify(default, (_MEMORY_TOKENS,)))}
    if device != "cpu":
        # Reserved and not allocated bytes, since the unused part of a page is gone from the device too.
        held_bytes = max(early_bytes, torch.cuda.max_memory_reserved(device)) - space.problem.weight_bytes
        sizes["tuning"] = tuning_bytes(space, _MEMORY_TOKENS), held_bytes
    detail = "; ".join(f"{name} {format_bytes(used)} of {format_bytes(plan)}" for name, (plan, used) in sizes.items())
    if any(used > planned + MIB for planned, used in sizes.values()):
        raise MoeAutotuneError(f"more memory than estimated: {detail}")
    figures = {name: {"estimated_bytes": plan, "measured_bytes": used} for name, (plan, used) in sizes.items()}
    source = f" from {default.params[CLASS]}" if isinstance(space, LayerSpace) else ""
    return Finding(" ".join([f"right results{source}; {detail}", *meter.notes()]), figures)


def cuda_memory(space: Space, folder: Path, device: str) -> Finding:
    """What CUDA takes outside PyTorch's allocator once a tune's kernels are loaded. Nothing else may use the GPU."""
    probed_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    cache = _tuned_cache(space.problem, folder, device)
    trials = screened_trials(Journal(folder, space.problem, cache.environment), space.name)
    launched = {tactic: tokens for tactic, tokens, trial in trials if not trial.failure}
    meter = Meter(Workload(space, cache.buckets[-1], Routing(), seed=0), device)
    for tactic, tokens in launched.items():
        meter.sample(tactic, tokens, turn=0)
    fall_bytes = probed_bytes - torch.cuda.mem_get_info(device)[0]
    cuda_bytes = fall_bytes - torch.cuda.memory_reserved(device)
    detail = (
        f"free memory fell by {format_bytes(fall_bytes)} over {len(launched)} tactics; CUDA itself took "
        f"{format_bytes(cuda_bytes)} of the {format_bytes(CUDA_ALLOWANCE_BYTES)} allowed for it"
    )
    if cuda_bytes > CUDA_ALLOWANCE_BYTES:
        raise MoeAutotuneError(f"{detail}. Unless another program used the GPU meanwhile, the allowance is too low")
    figures = {"fall_bytes": fall_bytes, "cuda_bytes": cuda_bytes, "allowance_bytes": CUDA_ALLOWANCE_BYTES}
    return Finding(detail, {**figures, "tactics": len(launched)})


def tune(problem: Problem, backend: str, cap: int, budget_s: float, folder: Path, device: str) -> Finding:
    cluster = local_cluster(torch.device(device).type)
    space = make_space(backend, problem, cluster.environment.device)
    usable_bytes = usable_for_tuning(space.device, cluster.free_bytes or 2**62)
    plan = plan_buckets(space, cap, cap, usable_bytes - problem.weight_bytes)
    if not plan.buckets:
        raise UnavailableError("too little memory is free")
    outcome = Tuner(cluster, folder).run([Task(space, plan)], Settings(time_budget_s=budget_s))
    for reason in outcome.dropped.values():
        raise MoeAutotuneError(reason)
    (cache,) = outcome.caches.values()
    result = cache.backends[backend]
    if faults := [each for each in result.rejections if not each.reason.startswith("pruned")]:
        raise MoeAutotuneError(f"{len(faults)} tactics failed, the first at {faults[0].tokens} tokens: {faults[0]}")
    if result.buckets != plan.buckets and result.limited_by != "time":
        raise MoeAutotuneError(f"the buckets end at {result.buckets[-1]}, not at {plan.buckets[-1]} as planned")
    best_gain = max(winner.gain for winner in result.winners)
    detail = f"{len(result.winners)} buckets, {outcome.trials_run} trials, up to {best_gain:.2f}x the default"
    return Finding(detail, {"problem": problem, "winners": result.winners, "settings": result.settings})


def served_layer(problem: Problem, folder: Path, device: str, *, graphs: bool) -> Finding:
    """`TunedMoE` from the cache at, between and above its buckets; with `graphs`, replayed on new inputs."""
    cache, weights = _tuned_cache(problem, folder, device), synthetic_weights(problem, device)
    runner = make_runner(cache.space(cache.recommended), torch.device(device))
    runner.prepare()
    pool = CheckPool(problem, weights, first_expert=0, seed=0, roundings=runner.roundings())
    layer = TunedMoE(cache, *weights, ep_rank=0, consume=True)
    layer.warm_up()
    sizes = (1, 3, cache.buckets[-1], 2 * layer.piece_tokens + 1)
    for tokens in sizes:
        _check_layer(layer, pool, synthetic_batch(problem, tokens, device), graphs)
    return Finding(f"right at {', '.join(map(str, sizes))} tokens")


def latency(space: Space, sizes: Sequence[int], folder: Path | None, device: str) -> Finding:
    """One of ours, from the cache in `folder`, or a rival as it ships, beside the roofline."""
    problem = space.problem
    cache = _tuned_cache(problem, folder, device) if folder else None
    roofline, rows, words = measure_roofline(problem, torch.device(device)), [], []
    for tokens, latency_us in time_sizes(space, sizes, device, cache).items():
        roofline_us = roofline.latency_us(layer_work(problem, Routing(), tokens, seed=0))
        rows.append({"tokens": tokens, "latency_us": latency_us, "roofline_us": roofline_us})
        words.append(f"{tokens}: {format_latency(latency_us)} ({latency_us / roofline_us:.1f}x)")
    return Finding(f"by tokens (over the roofline) {', '.join(words)}", {"roofline": roofline, "sizes": rows})


def screened_trials(journal: Journal, backend: str) -> Iterator[tuple[Tactic, int, Trial]]:
    """Each tactic that a search tried, with the bucket and the outcome."""
    for record in map(json.loads, journal.path.read_text().splitlines()):
        key = record["key"]
        if key["step"] == "screen" and key["backend"] == backend:
            yield Tactic(backend, key["params"][0]), key["tokens"][0], from_record(Trial, record["trials"][0])


def _check_layer(layer: TunedMoE, pool: CheckPool, batch: Batch, graphs: bool) -> None:
    out = torch.empty_like(batch.hidden)

    def call() -> None:
        out.copy_(layer(*batch))

    call()
    run = make_stopwatch(out.device).capture(call) if graphs else call
    for draw in range(3):
        rows = pool.fill(batch, draw)
        out.fill_(torch.nan)
        run()
        if reason := pool.mismatch(out, rows):
            raise WrongResultError(f"at {len(out)} tokens, {reason}")


def _tuned_cache(problem: Problem, folder: Path, device: str) -> TacticCache:
    try:
        return CacheSet.load(folder).find(problem, current_environment(device)).cache
    except CacheError:
        raise UnavailableError("the tuning step left no cache") from None
