import dataclasses

import pytest
import torch
from triton import knobs

from moe_autotune.backends.triton.features import (
    as_an_engine_quantizes,
    awkward_batches,
    check_case,
    feature_cases,
    looping_case,
)
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.environment import describe_device
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import GIB
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.support import H100

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
PROBLEM = Problem(num_experts=16, top_k=4, hidden_size=1024, intermediate_size=512, ep_size=2)


def prepared(problem, tokens):
    space = TritonSpace(problem, describe_device(CUDA))
    if reason := space.unsupported():
        pytest.skip(reason)
    runner, weights = TritonRunner(space, CUDA), synthetic_weights(problem, CUDA)
    batch = synthetic_batch(problem, tokens, CUDA)
    workspace = torch.empty(runner.workspace_bytes(tokens), dtype=torch.uint8, device=CUDA)
    return runner, weights, batch, torch.full_like(batch.hidden, torch.nan), workspace


@pytest.mark.parametrize("name", [case.name for case in feature_cases(H100)])
def test_each_feature_matches_the_reference(name):
    case = next(case for case in feature_cases(describe_device(CUDA)) if case.name == name)
    if case.skipped:
        pytest.skip(case.skipped)
    assert check_case(case, CUDA) is None


@pytest.mark.real_gpu(reason="too slow to compute on the host")
@pytest.mark.parametrize("name", [case.name for case in feature_cases(H100)])
def test_each_feature_is_right_and_repeatable_when_its_programs_loop(name):
    case = looping_case(next(case for case in feature_cases(describe_device(CUDA)) if case.name == name))
    if case.skipped:
        pytest.skip(case.skipped)
    assert check_case(case, CUDA, replays=200) is None


def test_a_replay_that_changes_one_bit_is_found(monkeypatch):
    run, calls = TritonRunner.run, []

    def run_then_spoil(runner, tactic, packed, batch, out, *rest):
        run(runner, tactic, packed, batch, out, *rest)
        if calls:
            out.view(torch.int16)[0, 0] ^= 1
        calls.append(tactic)

    case = feature_cases(describe_device(CUDA))[0]
    assert check_case(case, CUDA, replays=2) is None
    monkeypatch.setattr(TritonRunner, "run", run_then_spoil)
    assert "2 of 2 replays differ" in check_case(case, CUDA, replays=2)


@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
@pytest.mark.parametrize(
    "tokens", [2, pytest.param(3000, marks=pytest.mark.real_gpu(reason="too slow to compute on the host"))]
)
def test_a_graph_replays_new_routings_and_repeats_bit_for_bit(precision, tokens):
    problem = dataclasses.replace(PROBLEM, precision=precision, deterministic=True)
    runner, weights, batch, out, workspace = prepared(problem, tokens)
    leader = runner.space.default(tokens)
    for stage in runner.candidates(tokens).stages[1:]:  # the last stage turns PDL on for a small batch
        if not runner.space.rejects(leader.changed(stage[0]), tokens):
            leader = leader.changed(stage[0])
    for tactic in (runner.space.default(tokens), leader):
        call = tactic, runner.pack(weights), batch, out, workspace, problem.first_expert(1)
        runner.run(*call)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            runner.run(*call)
        for other in awkward_batches(problem, tokens, CUDA).values():
            batch.topk_ids.copy_(other.topk_ids)
            results = []
            for _ in range(20):
                workspace.fill_(0xFF)
                graph.replay()
                results.append(out.clone())
            assert mismatch(problem, out, reference_moe(problem, weights, batch, problem.first_expert(1))) is None
            assert all(torch.equal(result, out) for result in results)


@pytest.mark.parametrize(
    "name", ["no sort, split-K, bias, late wait", "late wait", "TMA stores, subtiles, unflattened"]
)
def test_overlapped_layers_share_a_workspace_in_a_graph(name):
    """Each layer has another routing, so one that overtook the last, or kept its sums, would be wrong."""
    case = next(case for case in feature_cases(describe_device(CUDA)) if case.name == name)
    if case.skipped:
        pytest.skip(case.skipped)
    problem, tactic = case.space.problem, case.tactic.changed({"pdl": True, "late_wait": True})
    runner, weights, _, _, workspace = prepared(problem, case.tokens)
    batches = list(awkward_batches(problem, case.tokens, CUDA).values())
    outs = [torch.full_like(batch.hidden, torch.nan) for batch in batches]
    packed, first_expert = runner.pack(weights), problem.first_expert(1)
    runner.load(tactic, packed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for batch, out in zip(batches, outs, strict=True):
            runner.run(tactic, packed, batch, out, workspace, first_expert)
    expected = [reference_moe(problem, weights, batch, first_expert) for batch in batches]
    for _ in range(10):
        graph.replay()
        assert [mismatch(problem, *pair) for pair in zip(outs, expected, strict=True)] == [None] * len(outs)


@pytest.mark.parametrize("tokens", [2, 40])
def test_fp8_hidden_states_can_be_captured_with_no_call_before(tokens):
    problem = dataclasses.replace(PROBLEM, precision="fp8_block")
    runner, weights, batch, out, workspace = prepared(problem, tokens)
    tactic, packed = runner.space.default(tokens), runner.pack(weights)
    given = as_an_engine_quantizes(problem, weights, batch)
    runner.load(tactic, packed, quantized_hidden=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        runner.run(tactic, packed, given, out, workspace, 0)
    graph.replay()
    assert mismatch(problem, out, reference_moe(problem, weights, batch)) is None


@pytest.mark.parametrize("precision", ["bf16", "fp8_block"])
@pytest.mark.real_gpu(reason="its tensors are too large to compute on the host")
def test_offsets_past_2_to_the_31(precision):
    if torch.cuda.mem_get_info()[0] < 20 * GIB:
        pytest.skip("needs 20 GiB")
    problem = Problem(num_experts=8, top_k=8, hidden_size=2048, intermediate_size=2048, precision=precision)
    tokens, ends = 2**17 + 100, torch.tensor([*range(8), *range(-8, 0)], device=CUDA)
    runner, weights, batch, out, workspace = prepared(problem, tokens)
    runner.run(runner.space.default(tokens), runner.pack(weights), batch, out, workspace, 0)
    assert mismatch(problem, out[ends], reference_moe(problem, weights, batch.rows(ends))) is None


@pytest.mark.parametrize("hidden_size", [1024, 1021])
def test_no_size_rank_or_offset_compiles_or_allocates(monkeypatch, hidden_size):
    problem = dataclasses.replace(PROBLEM, hidden_size=hidden_size)
    runner, weights, batch, out, workspace = prepared(problem, 1100)
    tactic, packed = runner.space.default(1024), runner.pack(weights)
    runner.run(tactic, packed, batch, out, workspace, 0)
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: pytest.fail("compiled while serving"))
    for start, tokens in enumerate([1024, 1, 16, 513]):
        rows, first_expert = slice(start, start + tokens), problem.first_expert(start % 2)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        runner.run(tactic, packed, batch.rows(rows), out[rows], workspace, first_expert)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert mismatch(problem, out[rows], reference_moe(problem, weights, batch.rows(rows), first_expert)) is None
