"""The checks that stand between a tactic and a win."""

import dataclasses
import functools
import itertools

import pytest
import torch

from moe_autotune.backends import make_space
from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.core.errors import MoeAutotuneError, UnavailableError
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.measure.routing import Routing
from moe_autotune.measure.timing import Stopwatch, make_stopwatch
from moe_autotune.measure.trial import WrongResultError
from moe_autotune.planning.fit.buckets import tuning_bytes
from tests.support import CPU, TINY


def meter_for(problem=TINY, tokens=300, **options):
    space = make_space("cpu", problem, CPU)
    return Meter(Workload(space, tokens, Routing(), seed=0, **options), "cpu"), space.default(1)


def spoil(monkeypatch, change):
    """`change(out, result, calls, workspace)` writes the output in the kernel's place."""
    run, calls = CpuRunner.run, itertools.count()

    def spoilt(self, tactic, packed, batch, out, workspace, first_expert):
        result, garbage = torch.empty_like(out), workspace.clone()
        run(self, tactic, packed, batch, result, workspace, first_expert)
        change(out, result, next(calls), garbage)

    monkeypatch.setattr(CpuRunner, "run", spoilt)


FAULTS = {
    "all zeros": lambda out, result, *_: out.zero_(),
    "three percent off": lambda out, result, *_: out.copy_(result * 1.03),
    "last row unwritten": lambda out, result, *_: out[:-1].copy_(result[:-1]),
    "one wrong row": lambda out, result, *_: out.copy_(result)[len(out) // 2].mul_(1.2),
    "adds to the output": lambda out, result, *_: out.add_(result),
    "reads unwritten scratch": lambda out, result, _, scratch: out.copy_(result + scratch[:2].view(out.dtype)),
    "wrong at the low end only": lambda out, result, *_: out.copy_(result * (len(out) > 257)),
    "wrong now and then": lambda out, result, calls, _: out.copy_(result * (calls != 3)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verification_catches(monkeypatch, fault):
    meter, tactic = meter_for()
    assert meter.verify(tactic, (257, 300)) > 0
    spoil(monkeypatch, FAULTS[fault])
    with pytest.raises(WrongResultError):
        meter.verify(tactic, (257, 300))


@pytest.mark.parametrize("left_in", ["output", "workspace"])
def test_a_tactic_cannot_pass_on_what_the_one_before_left_behind(monkeypatch, left_in):
    def honest(out, result, workspace):
        out.copy_(result)
        workspace[: result.nbytes].view(result.dtype).copy_(result.flatten())

    def lazy(out, result, workspace):
        if left_in == "workspace":
            out.copy_(workspace[: result.nbytes].view(result.dtype).view_as(out))

    meter, tactic = meter_for(tokens=1)
    run, results, ways = CpuRunner.run, [], [honest]

    def two_faced(self, tactic, packed, batch, out, workspace, first_expert):
        if not results:  # that of the check, which both screenings make with the same inputs
            run(self, tactic, packed, batch, out, workspace, first_expert)
            results.append(out.clone())
        ways[-1](out, results[0], workspace)

    monkeypatch.setattr(CpuRunner, "run", two_faced)
    meter.screen(tactic, 1, None)
    ways.append(lazy)
    with pytest.raises(WrongResultError, match="NaN"):
        meter.screen(tactic, 1, None)


def test_zeros_cannot_pass_where_one_token_would_rarely_reach_this_rank(monkeypatch):
    meter, tactic = meter_for(dataclasses.replace(TINY, num_experts=256, ep_size=64, num_local_experts=4), tokens=1)
    spoil(monkeypatch, FAULTS["all zeros"])
    with pytest.raises(WrongResultError):
        meter.screen(tactic, 1, None)


def test_a_replay_that_ignores_new_inputs_is_caught(monkeypatch):
    meter, tactic = meter_for()
    monkeypatch.setattr(
        Stopwatch, "capture", lambda self, call: functools.partial(meter._out.copy_, meter._out.clone())
    )
    with pytest.raises(WrongResultError):
        meter.verify(tactic, (8,))


def test_deterministic_mode_refuses_results_that_vary_within_tolerance(monkeypatch):
    spoil(monkeypatch, lambda out, result, calls, _: out.copy_(result)[0, :1].view(torch.int16).add_(calls % 2))
    meter, tactic = meter_for()
    meter.verify(tactic, (8,))
    with pytest.raises(WrongResultError, match="two runs differ"):
        meter_for(dataclasses.replace(TINY, deterministic=True))[0].verify(tactic, (8,))


@pytest.mark.parametrize(("odd_call", "repeats"), [(None, True), (1, False), (19, False)])
def test_one_replay_in_twenty_that_differs_by_one_bit_is_seen(monkeypatch, odd_call, repeats):
    meter, tactic = meter_for()
    monkeypatch.setattr("moe_autotune.measure.meter._REPEATING_S", 60)
    spoil(monkeypatch, lambda out, result, calls, _: out.copy_(result)[3, :1].view(torch.int16).add_(calls == odd_call))
    assert meter.repeats(tactic, 8) == repeats


@pytest.mark.gpu
def test_the_hosts_time_leaves_out_the_devices():
    stopwatch = make_stopwatch(torch.device("cuda"))
    call = functools.partial(torch.cuda._sleep, 50_000_000)
    assert min(stopwatch.host_us(call) for _ in range(3)) < stopwatch.time_us(call) / 10


def test_a_node_that_cannot_see_the_export_does_not_time_the_defaults_in_its_place(tmp_path):
    with pytest.raises(UnavailableError, match="all nodes share"):
        meter_for(export_folder=tmp_path / "on another node")


def test_nothing_runs_beyond_the_arena():
    meter, tactic = meter_for(tokens=8)
    with pytest.raises(MoeAutotuneError, match="do not fit an arena made for 8"):
        meter.screen(tactic, 9, None)


def test_the_arena_is_allocated_once_and_each_turn_has_a_routing_of_its_own(monkeypatch):
    (meter, tactic), seen = meter_for(), []
    monkeypatch.setattr(CpuRunner, "run", lambda *call: seen.append((call[3].topk_ids.tolist(), call[5].data_ptr())))
    for tokens, turn in itertools.product((8, 300), [*range(8)] * 2):
        meter.sample(tactic, tokens, turn)
    routings = [str(ids) for ids, _ in seen[:16]]
    assert len(set(routings)) == 8 and routings[:8] == routings[8:]
    assert len({address for _, address in seen}) == 1


@pytest.mark.parametrize(("best_us", "samples"), [(None, 16), (95.0, 16), (50.0, 4)])
def test_clear_losers_are_dropped_after_few_repeats(monkeypatch, best_us, samples):
    meter, tactic = meter_for()
    monkeypatch.setattr(Stopwatch, "time_us", lambda self, call: 100.0)
    assert len(meter.screen(tactic, 4, best_us)) == samples


@pytest.mark.parametrize("piece_tokens", [None, 256])
def test_tuning_stays_within_the_planned_memory(piece_tokens):
    problem = dataclasses.replace(TINY, hidden_size=512, intermediate_size=256)
    space = make_space("cpu", problem, CPU)

    def tune():
        meter, _ = meter_for(problem, 2048, piece_tokens=piece_tokens)
        for tactic in space.listing(2048):
            meter.screen(tactic, 2048, 1.0)

    planned_bytes = tuning_bytes(space, 2048, piece_tokens)
    assert planned_bytes / 2 < peak_bytes(tune, torch.device("cpu")) - problem.weight_bytes <= planned_bytes
