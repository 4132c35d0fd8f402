"""Our Triton kernels and the installed rivals behind one interface, checked and timed in one way."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_autotune.backends import BACKENDS, make_runner, make_space
from moe_autotune.backends.runner import Runner
from moe_autotune.cache import TacticCache
from moe_autotune.core.buckets import bucket_index
from moe_autotune.core.environment import Environment, current_environment
from moe_autotune.core.errors import InputError, UnavailableError, suggestion
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.reference import activate
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import Batch, ExpertWeights
from moe_autotune.measure.accuracy import CheckPool
from moe_autotune.measure.routing import Routing, routing_turns
from moe_autotune.measure.timing import Call, make_stopwatch
from moe_autotune.measure.trial import WrongResultError

OURS = "triton"
RIVALS = ("vllm_triton", "flashinfer_cutlass", "grouped_mm")
_ROUNDS = 5  # of the routings

# Takes a batch, the output and the rank's first expert, and gives the call that overwrites the output.
Contender = Callable[[Batch, Tensor, int], Call]


class ContenderTiming(NamedTuple):
    tokens: int
    latency_us: float  # the median


def contender_unavailable(
    name: str, problem: Problem, device: torch.device, here: Environment | None = None
) -> str | None:
    """Why a backend, or `grouped_mm`, cannot run the problem. Given the environment, it leaves the device alone."""
    if name not in (known := (*BACKENDS, "grouped_mm")):
        raise InputError(f"Unknown contender {name!r:.60}. {suggestion(name, known)}")
    here = here or current_environment(device)
    if name != "grouped_mm":
        space = make_space(name, problem, here.device)
        return space.unsupported() or space.unavailable(here.versions)
    if problem.precision is not Precision.BF16 or problem.hidden_size % 8 or problem.intermediate_size % 8:
        return "takes only bf16, in rows that are a multiple of 16 bytes"
    if not problem.activation.known:
        return f"has no {problem.activation.name} activation"
    if here.device.is_gpu and not here.device.has_wide_mma:
        return f"waits for the device on sm_{here.device.arch}, so it cannot be timed in a CUDA graph"
    return None


def _prepared_runner(name: str, problem: Problem, device: torch.device) -> Runner | None:
    """None for `grouped_mm`, which is no backend."""
    if name == "grouped_mm":
        return None
    runner = make_runner(make_space(name, problem, current_environment(device).device), device)
    runner.prepare()
    return runner


def _contender(runner: Runner | None, problem: Problem, weights: ExpertWeights, cache: TacticCache | None) -> Contender:
    """With the cache's winners if it has any for this contender, and else as shipped. It may rearrange the weights."""
    if runner is None:
        return lambda *call: functools.partial(_grouped_mm_moe, problem, weights, *call)
    name, device = runner.space.name, runner.device
    packed = runner.pack(weights, consume=True)

    def bind(batch: Batch, out: Tensor, first_expert: int) -> Call:
        tokens = len(out)
        if cache and name in cache.backends:
            tactic = cache.tactics(name)[bucket_index(cache.backends[name].buckets, tokens)]
        else:
            tactic = runner.candidates(tokens).default
        if reason := runner.space.rejects(tactic, tokens):
            raise UnavailableError(f"{name} cannot run {tokens:,} tokens: {reason}")
        workspace = torch.empty(runner.workspace_bytes(tokens), dtype=torch.uint8, device=device)
        return functools.partial(runner.run, tactic, packed, batch, out, workspace, first_expert)

    return bind


def time_contender(
    name: str,
    problem: Problem,
    sizes: Sequence[int],
    device: torch.device,
    cache: TacticCache | None = None,
    routing: Routing | None = None,
) -> Iterator[ContenderTiming]:
    """Check each size against the reference, then time it. Every contender gets the same weights and routings.

    Raises `UnavailableError` if the contender cannot run here, and `WrongResultError` if its result is wrong.
    """
    if reason := contender_unavailable(name, problem, device):
        raise UnavailableError(f"{name} {reason}")
    first_expert, stopwatch = problem.first_expert(problem.ep_ranks[0]), make_stopwatch(device)
    weights = synthetic_weights(problem, device)
    runner = _prepared_runner(name, problem, device)
    roundings = runner.roundings() if runner else (DEFAULT_ROUNDING,)
    pool = CheckPool(problem, weights, first_expert, seed=0, rounding=roundings)
    contender = _contender(runner, problem, weights, cache)
    for tokens in sizes:
        batch = synthetic_batch(problem, tokens, device)
        rows, out = pool.fill(batch, draw=0), torch.full_like(batch.hidden, torch.nan)
        call = contender(batch, out, first_expert)
        call()
        if reason := pool.mismatch(out, rows):
            raise WrongResultError(f"{name} at {tokens:,} tokens: {reason}")
        replay, samples_us = stopwatch.capture(call), []
        for ids in list(routing_turns(problem, routing or Routing(), tokens, seed=0)) * _ROUNDS:
            batch.topk_ids.copy_(ids)
            samples_us.append(stopwatch.time_us(replay))
        yield ContenderTiming(tokens, statistics.median(samples_us))


def _grouped_mm_moe(problem: Problem, weights: ExpertWeights, batch: Batch, out: Tensor, first_expert: int) -> None:
    """Sort, two `grouped_mm` and a sum, in eager PyTorch and without waiting for the device."""
    count, ids = problem.num_local_experts, batch.topk_ids.flatten() - first_expert
    remote = (ids < 0) | (ids >= count)
    experts, routes = ids.masked_fill(remote, count).sort()
    ends = torch.searchsorted(experts, torch.arange(count, dtype=ids.dtype, device=ids.device), right=True).int()
    values = batch.hidden[routes // problem.top_k]
    for projection in weights:
        values = F.grouped_mm(values, projection.weight.mT, offs=ends)
        if projection.bias is not None:
            values += projection.bias[experts.clamp(max=count - 1)]
        if projection is weights.gate_up:
            values = activate(problem.activation, values)
    results = torch.empty_like(values).index_copy_(0, routes, values)
    if problem.ep_size > 1:
        results.masked_fill_(remote[:, None], 0)  # `grouped_mm` leaves the rows past its last group unwritten
    route_weights = batch.topk_weights.to(out.dtype)[:, None]
    torch.bmm(route_weights, results.view(len(out), problem.top_k, -1), out=out[:, None])
