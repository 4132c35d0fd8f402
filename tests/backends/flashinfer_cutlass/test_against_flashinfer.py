"""Our sizes and orders, held against what FlashInfer's own code gave or does."""

from itertools import pairwise

import pytest
import torch

from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.flashinfer_cutlass.workspace import call_bytes, profiler_bytes
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.flashinfer_stand_in import core, standing_in
from tests.flashinfer_stand_in.layers import BACKEND, problem_of
from tests.flashinfer_stand_in.recorded import recorded_sizes
from tests.support import H100


def test_the_formula_gives_every_recorded_size():
    assert len(recorded_sizes()) > 150
    for case, sizes in recorded_sizes().items():
        problem, device = case.problem(), case.device()
        profiled = [profiler_bytes(problem, device, case.tokens, gemm) for gemm in (1, 2)]
        assert [call_bytes(problem, device, case.tokens), *profiled] == sizes, case


@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_block", "nvfp4", "mxfp4"])
def test_the_runner_asks_about_the_layer_that_was_planned(precision):
    checked = 0
    for case in recorded_sizes():
        space = make_space(BACKEND, case.problem(), case.device())
        # The table has no padded layers, nor the second rank that block FP8 is told of.
        is_recorded = space.kernel_problem == space.problem and (case.ep_size > 1 or precision != "fp8_block")
        if case.precision == precision and case.tokens > 1 and is_recorded and not space.unsupported():
            with standing_in(case.device(), only_recorded=True):
                runner = make_runner(space, torch.device("cpu"))
                runner.prepare()
                assert runner.notes(case.tokens) == []
            checked += 1
    assert checked >= 2


@pytest.mark.parametrize("sizes", [(256, 128), (128, 1024), (2048, 128)], ids=str)
def test_the_tuners_peak_is_its_largest_buffer_with_the_one_before_or_after(sizes):
    """Its profiler takes the next buffer and then lets go of the last, in the order that its real tuner asks."""
    from flashinfer import autotune

    problem = problem_of("bf16", hidden_size=sizes[0], intermediate_size=sizes[1])
    batch, weights = synthetic_batch(problem, 4), synthetic_weights(problem)
    operands = (
        batch.hidden,
        batch.topk_ids.int(),
        batch.topk_weights.float(),
        weights.gate_up.weight,
        weights.down.weight,
    )
    with standing_in(H100, computes=False, tactic_counts=(1, 1)) as module, autotune(True):
        core.cutlass_fused_moe(*operands, torch.bfloat16, [], tune_max_num_tokens=1024)
    buffers = [profiler_bytes(problem, H100, tokens, gemm) for gemm, tokens in dict.fromkeys(module.profiled)]
    space = make_space(BACKEND, problem, H100)
    assert space.call_memory().tuner_peak_bytes(1024) == max(map(sum, pairwise(buffers)))
    assert space.call_memory().tuner_bytes(1024) == buffers[-1]
