"""The kernels' results and memory accesses, in Triton's interpreter."""

import dataclasses
import mmap
from unittest import mock

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from moe_autotune.backends.triton.features import as_an_engine_quantizes, awkward_batches, check_case, feature_cases
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.triton.launches import Sequencer
from moe_autotune.kernels.weights import Batch, ExpertWeights
from tests.interpreter import interpreted, repair_interpreter
from tests.kernels.triton.guard import run_guarded
from tests.support import H100

pytestmark = interpreted

CPU = torch.device("cpu")
TWO_SMS = dataclasses.replace(H100, sm_count=2)  # so that persistent programs take several tiles each
SMALL = Problem(num_experts=3, top_k=2, hidden_size=64, intermediate_size=32)


@pytest.fixture(autouse=True, scope="module")
def _repaired():
    repair_interpreter()


def assert_matches(problem, out, weights, batch, first_expert=0):
    expected = reference_moe(problem, weights, batch, first_expert)
    assert mismatch(problem, out, expected) is None
    # The interpreter rounds as the reference does, so FP8 must come far closer than a GPU has to.
    assert (out - expected).norm() <= 1.2e-2 * expected.norm()


def run(problem, weights, batch, **changes):
    runner = TritonRunner(TritonSpace(problem, TWO_SMS), CPU)
    out = torch.full(batch.hidden.shape, torch.nan, dtype=batch.hidden.dtype)
    workspace = torch.empty(runner.workspace_bytes(len(out)), dtype=torch.uint8)
    runner.run(runner.space.default(len(out)).changed(changes), runner.pack(weights), batch, out, workspace, 0)
    return out


@pytest.mark.parametrize("case", feature_cases(TWO_SMS), ids=lambda case: case.name)
def test_each_feature_matches_the_reference_on_awkward_routings(case):
    if "warps" in case.name:  # the interpreter ignores the switch, so any release of Triton will do
        case = next(other for other in feature_cases(dataclasses.replace(TWO_SMS, arch=100)) if other.name == case.name)
    assert case.space.rejects(case.tactic, case.tokens) is None
    assert case.skipped is None or "needs Triton" in case.skipped
    problem = case.space.problem
    weights, first_expert = synthetic_weights(problem), problem.first_expert(1)
    for batch in awkward_batches(problem, case.tokens, CPU).values():
        given = as_an_engine_quantizes(problem, weights, batch) if case.quantized_hidden else batch
        out = run_guarded(case.space, case.tactic, weights, given, first_expert)
        assert_matches(problem, out, weights, batch, first_expert)


@st.composite
def _problems(draw):
    experts, precision = draw(st.integers(1, 5)), draw(st.sampled_from(["fp8_block", "fp8", "bf16", "fp16"]))
    return Problem(
        num_experts=experts,
        top_k=draw(st.integers(1, min(experts, 3))),
        hidden_size=draw(st.sampled_from([136, 33, 128])),
        intermediate_size=draw(st.sampled_from([200, 17, 96, 128])),
        precision=precision,
        per_channel=precision == "fp8" and draw(st.booleans()),
        activation=draw(st.sampled_from([Activation(), Activation("relu2", gated=False)])),
        has_bias=draw(st.booleans()),
        ep_size=draw(st.integers(1, min(experts, 2))),
    )


def has_rounding_tie(problem, hidden):
    """Whether an input lies halfway between two FP8 values. The reference divides by its scale and the kernels multiply
    by the reciprocal, so they may pick either, and all of that token's later roundings then differ."""
    if not (problem.per_channel or problem.format.block_scaled):
        return False
    groups = hidden.float().split(128 if problem.format.block_scaled else problem.hidden_size, dim=1)
    scaled = torch.cat([group * 448 / group.abs().amax(1, keepdim=True) for group in groups], dim=1)
    below, above = ((scaled * factor).to(torch.float8_e4m3fn).float() for factor in (1 - 2e-7, 1 + 2e-7))
    return not torch.equal(below, above)


@settings(max_examples=20, phases=[Phase.generate])  # shrinking in the interpreter takes five minutes
@given(_problems(), st.sampled_from([3, 1, 20]), st.randoms(use_true_random=False))
def test_any_offered_tactic_matches_the_reference(problem, tokens, random):
    space = TritonSpace(problem, TWO_SMS)
    tactic = space.default(bucket := tokens * random.choice([1, 64]))
    for stage in space.candidates(bucket).stages:
        tactic = tactic.changed(random.choice(stage))
    assume(not space.rejects(tactic, tokens))
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, tokens)
    assume(not has_rounding_tie(problem, batch.hidden))
    assert_matches(problem, run_guarded(space, tactic, weights, batch, 0), weights, batch)


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "fp8", "activation": Activation("relu2", gated=False)},
        {"precision": "fp8", "per_channel": True, "intermediate_size": 256},
        {"precision": "fp8_block", "intermediate_size": 200},
    ],
    ids=["ungated, per tensor", "per channel, quantized later", "ragged blocks"],
)
def test_split_k_in_each_way_of_quantizing(changes):
    problem = dataclasses.replace(SMALL, hidden_size=512, has_bias=True, **changes)
    space, weights, batch = TritonSpace(problem, TWO_SMS), synthetic_weights(problem), synthetic_batch(problem, 1)
    tiles = {"up_block_n": 128, "up_block_k": 128, "up_stages": 2, "down_block_n": 128, "down_stages": 2}
    tactic = space.default(1).changed({**tiles, "up_split_k": 4, "pdl": True, "late_wait": True})
    assert space.rejects(tactic, 1) is None
    assert_matches(problem, run_guarded(space, tactic, weights, batch, 0), weights, batch)


def test_the_output_may_be_the_memory_of_the_hidden_states():
    runner, weights = TritonRunner(TritonSpace(SMALL, TWO_SMS), CPU), synthetic_weights(SMALL)
    batch = synthetic_batch(SMALL, 17)
    in_place = batch._replace(hidden=batch.hidden.clone())
    workspace = torch.empty(runner.workspace_bytes(17), dtype=torch.uint8)
    runner.run(runner.space.default(17), runner.pack(weights), in_place, in_place.hidden, workspace, 0)
    assert_matches(SMALL, in_place.hidden, weights, batch)


def test_the_guard_catches_a_wait_that_comes_too_late():
    space, weights, batch = TritonSpace(SMALL, TWO_SMS), synthetic_weights(SMALL), synthetic_batch(SMALL, 1)
    tactic = space.default(1).changed({"sort": True, "pdl": True, "late_wait": True})
    with (
        mock.patch("moe_autotune.kernels.triton.launches.late_waiters", return_value={"gate_up"}),
        pytest.raises(AssertionError, match="is read before the wait"),
    ):
        run_guarded(space, tactic, weights, batch, 0)


def test_check_case_reports_a_wrong_result():
    case = next(case for case in feature_cases(TWO_SMS) if case.name == "bf16, no sort")
    assert check_case(case, CPU) is None
    with mock.patch.object(InterpreterBuilder, "create_exp", InterpreterBuilder.create_fabs):
        assert "relative error" in check_case(case, CPU)


def test_rows_wider_than_one_tile_of_the_quantizer_and_the_combine():
    problem = Problem(num_experts=1, top_k=1, hidden_size=4200, intermediate_size=16, precision="fp8", per_channel=True)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 2)
    batch.hidden[0, -1] = 50
    out = run(problem, weights, batch, inline_quantize=False, up_block_k=256, down_block_n=256)
    assert_matches(problem, out, weights, batch)


def test_more_routes_than_the_sort_reads_at_once():
    problem = Problem(num_experts=64, top_k=64, hidden_size=16, intermediate_size=16, ep_size=32)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 65)
    with mock.patch.object(Sequencer, "launches", _combining_only([0, 64])):
        out = run(problem, weights, batch)
    assert_matches(problem, out[[0, 64]], weights, batch.rows([0, 64]))


@pytest.mark.parametrize(
    ("precision", "sizes"), [("bf16", {}), ("bf16", {"hidden_size": 200, "intermediate_size": 72}), ("fp8_block", {})]
)
def test_transposed_weights_and_unaligned_hidden_states(precision, sizes):
    problem = dataclasses.replace(SMALL, precision=precision, **sizes)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 3)
    views = ExpertWeights(*(dataclasses.replace(part, weight=part.weight.mT.contiguous().mT) for part in weights))
    shifted = torch.cat([batch.hidden.new_zeros(1), batch.hidden.flatten()])[1:].view_as(batch.hidden)
    out = run(problem, views, batch._replace(hidden=shifted), up_tma=precision == "bf16" and not sizes)
    assert torch.equal(out, run(problem, weights, batch))
    assert torch.equal(shifted, batch.hidden)


def test_an_all_zero_row_quantizes_to_zero():
    problem = dataclasses.replace(SMALL, precision="fp8_block")
    batch = synthetic_batch(problem, 2)
    batch.hidden[0] = 0
    out = run(problem, synthetic_weights(problem), batch)
    assert not out[0].any()
    assert out[1].any()


def test_offsets_past_2_to_the_31():
    """Only the last token is local, so only its pages of the 4 GiB buffers come to exist."""
    problem = Problem(num_experts=1, top_k=1, hidden_size=2**14, intermediate_size=16)
    tokens, space = 2**17 + 1, TritonSpace(problem, TWO_SMS)
    weights, last = synthetic_weights(problem), synthetic_batch(problem, 1)
    hidden, out = (_untouched(2 * tokens * 2**14).view(torch.bfloat16).view(tokens, -1) for _ in range(2))
    batch = Batch(hidden, torch.full((tokens, 1), -1, dtype=torch.int32), torch.ones(tokens, 1))
    hidden[-1], batch.topk_ids[-1] = last.hidden[0], 0
    assert hidden[-1].storage_offset() >= 2**31
    tiles = {"up_block_m": 16, "up_block_n": 16, "up_block_k": 256, "down_block_m": 16, "down_block_n": 256}
    tactic = space.default(tokens).changed({**tiles, "up_persistent": 1, "down_persistent": 1})
    with mock.patch.object(Sequencer, "launches", _combining_only([tokens - 1])):
        TritonRunner(space, CPU).run(
            tactic, weights.tensors(), batch, out, _untouched(space.workspace_bytes(tokens)), 0
        )
    assert_matches(problem, out[-1:], weights, last)


def test_a_short_workspace_is_refused():
    runner, batch = TritonRunner(TritonSpace(SMALL, TWO_SMS), CPU), synthetic_batch(SMALL, 4)
    workspace = torch.empty(runner.workspace_bytes(4) - 1, dtype=torch.uint8)
    packed = runner.pack(synthetic_weights(SMALL))
    with pytest.raises(ValueError, match="4 tokens need a workspace of"):
        runner.run(runner.space.default(4), packed, batch, torch.empty_like(batch.hidden), workspace, 0)


def _untouched(size_bytes):
    try:
        memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    except OSError:
        pytest.skip("the system does not overcommit memory")
    return torch.frombuffer(memory, dtype=torch.uint8)


def _combining_only(tokens, launches=Sequencer.launches):
    """`Sequencer.launches`, with the combine cut down to the programs of those tokens."""

    class Combine:
        def __init__(self, kernel):
            self._kernel = kernel

        def __getitem__(self, grid):
            return lambda *args: self._run((len(tokens), *grid[1:]), args)

        def _run(self, grid, args):
            def place(builder, x, y, z):
                builder.grid_idx = tokens[x], y, z

            with mock.patch.object(InterpreterBuilder, "set_grid_idx", place):
                self._kernel[grid](*args)

    def cut(*args):
        *earlier, combine = launches(*args)
        return [*earlier, combine._replace(kernel=Combine(combine.kernel))]

    return cut
