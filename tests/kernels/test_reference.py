"""The reference, against scalar arithmetic and transformers' own experts, and the limits of `mismatch`."""

import math

import pytest
import torch

from moe_autotune import Activation, Problem
from moe_autotune.core.formats.rounding import to_e4m3
from moe_autotune.kernels import reference
from moe_autotune.kernels.reference import activate, mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import ExpertWeights, Projection

GPT_OSS = Activation(alpha=1.702, beta=1, limit=7)
FORMULAS = {
    Activation(): lambda gate, up: gate / (1 + math.exp(-gate)) * up,
    Activation(limit=10): lambda gate, up: min(gate, 10) / (1 + math.exp(-min(gate, 10))) * max(-10, min(up, 10)),
    GPT_OSS: lambda gate, up: min(gate, 7) / (1 + math.exp(-1.702 * min(gate, 7))) * (max(-7, min(up, 7)) + 1),
    Activation("geglu"): lambda gate, up: gate / 2 * (1 + math.erf(gate / math.sqrt(2))) * up,
    Activation("geglu_tanh"): lambda gate, up: (
        gate / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
    ),
}


def problem_of(precision="fp32", **changes):
    sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 128, "intermediate_size": 128}
    return Problem(precision=precision, **{**sizes, **changes})


@pytest.mark.parametrize("activation", FORMULAS, ids=str)
def test_gated_activations_follow_their_formulas(activation):
    points = torch.tensor([-12, -8, -2, -0.3, 0, 1.5, 8, 12], dtype=torch.float64)
    pairs = torch.cartesian_prod(points, points)
    expected = [FORMULAS[activation](gate, up) for gate, up in pairs.tolist()]
    assert activate(activation, pairs)[:, 0].tolist() == pytest.approx(expected, abs=1e-12)


def test_relu2_is_ungated():
    assert activate(Activation("relu2", gated=False), torch.tensor([[-2.0, 0.5, 3.0]])).tolist() == [[0, 0.25, 9]]


def test_it_equals_the_gpt_oss_experts_of_transformers():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    problem = problem_of(activation=GPT_OSS, has_bias=True, hidden_size=24, intermediate_size=16)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 19)
    batch = batch._replace(hidden=6 * batch.hidden)  # large enough to be clamped
    config = GptOssConfig(intermediate_size=16, num_local_experts=4, hidden_size=24, experts_implementation="eager")
    theirs = GptOssExperts(config)
    interleaved = torch.arange(32).view(2, 16).T.flatten()
    theirs.load_state_dict(
        {
            "gate_up_proj": weights.gate_up.weight[:, interleaved].mT,
            "gate_up_proj_bias": weights.gate_up.bias[:, interleaved],
            "down_proj": weights.down.weight.mT,
            "down_proj_bias": weights.down.bias,
        }
    )
    expected = theirs(batch.hidden, batch.topk_ids.long(), batch.topk_weights)
    torch.testing.assert_close(reference_moe(problem, weights, batch), expected, rtol=1e-4, atol=1e-4)


def test_ep_ranks_sum_to_the_whole_layer():
    whole, share = problem_of(), problem_of(ep_size=2)
    weights, batch = synthetic_weights(whole), synthetic_batch(whole, 9)
    batch.topk_ids[0] = -1
    parts = [
        reference_moe(share, ExpertWeights(*(Projection(p.weight[first : first + 2]) for p in weights)), batch, first)
        for first in (0, 2)
    ]
    torch.testing.assert_close(sum(parts), reference_moe(whole, weights, batch))
    assert not sum(parts)[0].any()


@pytest.mark.parametrize(
    "turn_on_tf32",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
    ids=["the old way", "the new way"],
)
def test_it_multiplies_in_full_float32_whatever_the_process_has_set(monkeypatch, turn_on_tf32):
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    problem, seen = problem_of(), set()
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 3)
    monkeypatch.setattr(reference, "round_input", lambda *given: seen.add(precisions()) or given[2])
    turn_on_tf32()
    try:
        before = precisions()
        reference_moe(problem, weights, batch)
        assert seen == {("ieee", "ieee")}
        assert precisions() == before and before[0] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def hopper_gemm(values, projection):
    """FP8 fast accumulation: 32 products at a time are cut off 13 bits below the largest term, and so is the sum."""
    left, right = to_e4m3(values / projection.input_scale).float(), projection.weight[0].float()
    total = torch.zeros(len(left), len(right), 1)
    for rows, columns in zip(left.split(32, 1), right.split(32, 1), strict=True):
        terms = torch.cat([total, rows[:, None] * columns], 2)
        unit = (terms.abs().amax(2, keepdim=True).frexp().exponent - 14.0).exp2()
        total = (terms / unit).trunc().sum(2, keepdim=True) * unit
        total = (total.view(torch.int32) & ~1023).view(torch.float32)
    return (total[..., 0] * projection.scale * projection.input_scale).bfloat16().float()


def test_the_fp8_limit_admits_hoppers_short_accumulator_at_deepseeks_width():
    problem = problem_of("fp8", num_experts=1, top_k=1, hidden_size=7168)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 48)
    activated = activate(problem.activation, hopper_gemm(batch.hidden.float(), weights.gate_up))
    out = torch.cat([hopper_gemm(rows, weights.down) for rows in activated.split(4)])
    expected = reference_moe(problem, weights, batch)
    assert 0.01 < (out - expected).norm() / expected.norm() < 0.75 * problem.format.tolerance


@pytest.mark.parametrize("precision", ["fp8", "fp8_block", "nvfp4", "mxfp4"])
def test_the_tolerance_is_tighter_than_input_quantization(precision, monkeypatch):
    problem = problem_of(precision)
    weights, batch = synthetic_weights(problem), synthetic_batch(problem, 251)
    expected = reference_moe(problem, weights, batch)
    monkeypatch.setattr(reference, "round_input", lambda problem, projection, values, rounding: values)
    assert "relative error" in mismatch(problem, reference_moe(problem, weights, batch), expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8", "fp8_block", "nvfp4", "mxfp4"])
def test_mismatch_finds_one_bad_row_among_thousands(precision):
    problem, expected = problem_of(precision), torch.randn(4000, 32, generator=torch.Generator().manual_seed(0))
    expected[5] = 0

    def verdict(row, value):
        out = expected.clone()
        out[row] = value
        return mismatch(problem, out, expected)

    assert verdict(7, expected[7]) is None
    assert verdict(7, 0) is not None
    assert "NaN" in verdict(7, torch.nan)
    assert "not zero" in verdict(5, 1e-6)
    assert mismatch(problem, torch.zeros(1, 32), expected[:1]) is not None
