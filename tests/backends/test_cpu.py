import dataclasses

import pytest
import torch

from moe_autotune import Activation, Problem
from moe_autotune.backends import make_runner, make_space
from moe_autotune.kernels.cpu.native import build_grouped_gemm
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.measure.peak_memory import peak_bytes
from tests.support import CPU, TINY

PROBLEMS = {
    "plain": TINY,
    "odd sizes": Problem(num_experts=5, top_k=3, hidden_size=67, intermediate_size=35),
    "uneven EP": Problem(num_experts=11, top_k=3, hidden_size=96, intermediate_size=32, ep_size=3, num_local_experts=3),
    "gpt-oss": dataclasses.replace(TINY, activation=Activation(alpha=1.702, beta=1, limit=1.5), has_bias=True),
    "clamped": dataclasses.replace(TINY, activation=Activation(limit=1)),
    "geglu": dataclasses.replace(TINY, activation=Activation("geglu")),
    "geglu_tanh": dataclasses.replace(TINY, activation=Activation("geglu_tanh")),
    "relu2": dataclasses.replace(TINY, activation=Activation("relu2", gated=False)),
}


def runner_for(problem):
    runner = make_runner(make_space("cpu", problem, CPU), torch.device("cpu"))
    runner.prepare()
    return runner


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_tactic_matches_the_reference_on_awkward_routings(name, precision):
    problem = dataclasses.replace(PROBLEMS[name], precision=precision)
    runner, weights, first = runner_for(problem), synthetic_weights(problem), problem.first_expert(problem.ep_ranks[-1])
    batch = synthetic_batch(problem, 233)
    routings = batch.topk_ids, batch.topk_ids.masked_fill(batch.topk_ids % 2 == 0, -1)
    routings += torch.full_like(batch.topk_ids, first + 1), torch.full_like(batch.topk_ids, -1)
    for routed in [batch.rows(slice(1)), *(batch._replace(topk_ids=ids) for ids in routings)]:
        expected = reference_moe(problem, weights, routed, first)
        for tactic in runner.space.listing(233):
            out = torch.full_like(routed.hidden, torch.nan)
            workspace = torch.full((runner.workspace_bytes(len(out)),), 0xFF, dtype=torch.uint8)
            runner.run(tactic, runner.pack(weights), routed, out, workspace, first)
            assert mismatch(problem, out, expected) is None, tactic


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 with AVX2")
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "native"])
def test_the_c_kernel_is_right_for_each_instruction_set_and_writes_only_its_rows(target):
    torch.manual_seed(0)
    starts = torch.tensor([0, 0, 1, 8, 213])
    rows, weight = torch.randn(213, 128).bfloat16()[:, :96], torch.randn(4, 260, 96).bfloat16()
    out = torch.full((215, 260), 7.0).bfloat16()
    pointers = rows.data_ptr(), 128, weight.data_ptr(), out[1:].data_ptr(), starts.data_ptr()
    build_grouped_gemm(target)(*pointers, *weight.shape, 2)
    expected = torch.cat([rows[starts[e] : starts[e + 1]].float() @ weight[e].float().T for e in range(4)])
    torch.testing.assert_close(out[1:-1].float(), expected, rtol=2**-8, atol=1e-4)
    assert (out[[0, -1]] == 7).all()


def test_without_a_compiler_the_other_tactics_remain(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    build_grouped_gemm.cache_clear()
    runner = runner_for(TINY)
    assert [change["gemm"] for change in runner.candidates(4).stages[0]] == ["grouped_mm", "upcast", "loop"]
    assert "install GCC" in runner.notes(4)[0]


@pytest.mark.parametrize("tokens", [1, 512])
def test_the_estimate_covers_what_each_tactic_really_allocates(tokens):
    problem = dataclasses.replace(TINY, hidden_size=512, intermediate_size=256)
    runner, batch = runner_for(problem), synthetic_batch(problem, tokens)
    packed, out = runner.pack(synthetic_weights(problem)), torch.empty_like(batch.hidden)

    def measured_bytes(tactic):
        def call():
            runner.run(tactic, packed, batch, out, torch.empty(runner.workspace_bytes(tokens), dtype=torch.uint8), 0)

        return peak_bytes(call, torch.device("cpu"))

    most_bytes = max(map(measured_bytes, runner.space.listing(tokens)))
    assert runner.space.workspace_bytes(tokens) / 3 < most_bytes <= runner.space.workspace_bytes(tokens)


def test_quantized_problems_are_declined_with_a_reason():
    assert "--precision bf16" in make_space("cpu", dataclasses.replace(TINY, precision="fp8"), CPU).unsupported()
