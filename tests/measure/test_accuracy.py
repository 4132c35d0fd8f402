"""What `CheckPool` passes and rejects, for each precision and each way in which kernels round."""

import dataclasses
import functools

import pytest
import torch

from moe_autotune import InputError, Problem
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.kernel_rounding import WEIGHT_ONLY, Inputs, Rounding, roundings_of
from moe_autotune.kernels.quantization import dequantize_weight
from moe_autotune.kernels.reference import reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import Batch, Projection, codec_of
from moe_autotune.measure.accuracy import CheckPool
from tests.engines.vllm_classes import described_classes
from tests.measure.imitation import Imitation

FUSED = ()
SILU_AND_MUL = ("gemm1", "gate", "activation")
THROUGH_FP8 = ("gemm1 in fp8",)
# A precision, a kernel, whether the engine uses E8M0, and what that kernel does by its source.
KERNELS = [
    ("fp8_block", "TritonExperts", False, Imitation("fp8 blocks", keeps=("gemm1",))),
    ("fp8_block", "TritonExperts", True, Imitation("e8m0 blocks", keeps=SILU_AND_MUL)),
    ("fp8_block", "TritonOrDeepGemmExperts", True, Imitation("e8m0 blocks")),
    ("fp8_block", "FlashInferExperts", True, Imitation("fp8 blocks")),
    ("fp8_block", "flashinfer_trtllm", False, Imitation("fp8 blocks", keeps=THROUGH_FP8)),
    ("fp8_block", "TrtLlmFp8ExpertsMonolithic", True, Imitation("e8m0 blocks", "fp8 blocks", THROUGH_FP8)),
    ("fp8_block", "MarlinExperts", True, Imitation()),
    ("fp8", "TritonOrCutlassExperts", False, Imitation("fp8 calibrated", keeps=SILU_AND_MUL)),
    ("fp8", "TrtLlmFp8ExpertsMonolithic", False, Imitation("fp8 calibrated", keeps=FUSED)),
    ("fp8", "HummingIndexedExperts", False, Imitation()),
    ("nvfp4", "CutlassExpertsFp4", False, Imitation("nvfp4")),
    ("nvfp4", "TrtLlmNvFp4ExpertsModular", False, Imitation("nvfp4", keeps=FUSED, fast_sigmoid=True)),
    ("nvfp4", "FlashInferCuteDSLExperts", False, Imitation("nvfp4", keeps=FUSED)),
    ("nvfp4", "marlin", False, Imitation(keeps=SILU_AND_MUL)),
    ("mxfp4", "TrtLlmMxfp4Mxfp8ExpertsModular", False, Imitation("mxfp8", keeps=FUSED)),
    ("mxfp4", "DeepGemmFP4Experts", True, Imitation("e8m0 blocks")),
    ("mxfp4", "CutlassExpertsMxfp4", False, Imitation("mxfp4")),
    ("mxfp4", "OAITritonExperts", False, Imitation(keeps=("activation",))),
    ("int4", "MarlinExperts", False, Imitation(keeps=SILU_AND_MUL)),
]
CASES = [
    (precision, roundings_of(name, Precision(precision), e8m0=e8m0)[0], how) for precision, name, e8m0, how in KERNELS
]
CASES.append(("fp8", Rounding(inputs=Inputs.PER_TOKEN), Imitation("fp8 tokens")))
NAMES = [*(f"{precision}-{name}-{e8m0}" for precision, name, e8m0, _ in KERNELS), "fp8-per-token"]
each_case = pytest.mark.parametrize(("precision", "rounding", "imitation"), CASES, ids=NAMES)
SIZES = (1, 7, 600)


@functools.cache
def layer_of(precision):
    problem = Problem(num_experts=6, top_k=4, hidden_size=256, intermediate_size=128, precision=precision)
    return problem, synthetic_weights(problem)


@functools.cache
def pool_of(precision, *roundings):
    return CheckPool(*layer_of(precision), first_expert=0, seed=0, roundings=roundings)


@functools.cache
def imitated(precision, imitation, tokens, fault=None):
    """The output for a batch from the pool, and which rows those are. Every pool of a precision has the same."""
    problem, weights = layer_of(precision)
    batch = synthetic_batch(problem, tokens)
    rows = pool_of(precision, WEIGHT_ONLY).fill(batch, draw=0)
    if fault:
        weights = weights._replace(down=fault(weights.down, batch))
    # A large batch repeats the pool's tokens, so each is computed once.
    distinct, places = rows.unique(return_inverse=True)
    firsts = (rows == distinct[:, None]).int().argmax(1)
    return imitation.run(problem, weights, Batch(*(part[firsts] for part in batch)))[places], rows


def drop_an_expert(down, batch):
    batch.topk_ids[batch.topk_ids == 0] = -1
    return down


def double_one_experts_scales(down, batch):
    name = "scale" if down.global_scale is None else "global_scale"
    scale = getattr(down, name).clone()
    scale[0] = scale[0] + 1 if scale.dtype == torch.uint8 else scale[0] * 2
    return dataclasses.replace(down, **{name: scale})


def scale_up_by_a_tenth(down, batch):
    batch.topk_weights.mul_(1.1)
    return down


def read_the_next_scale(down, batch):
    """That of the next block or group, or where a matrix has but one, of the next expert."""
    scale = down.scale.float().flatten().roll(1).view_as(down.scale)
    return dataclasses.replace(down, scale=scale.to(down.scale.dtype))


@each_case
def test_a_kernel_passes_under_its_own_rounding(precision, rounding, imitation):
    for tokens in SIZES:
        assert pool_of(precision, rounding).mismatch(*imitated(precision, imitation, tokens)) is None


@each_case
def test_a_dropped_expert_and_a_wrong_scale_are_caught_whatever_rounding_is_tried(precision, rounding, imitation):
    pool = pool_of(precision, rounding, *roundings_of("unknown", Precision(precision), e8m0=True))
    faults = [(fault, tokens) for fault in (drop_an_expert, double_one_experts_scales) for tokens in SIZES]
    faults.append((scale_up_by_a_tenth, 600))
    if precision != "fp8":  # whose experts have much the same scale
        faults.append((read_the_next_scale, 600))
    for fault, tokens in faults:
        assert "relative error" in pool.mismatch(*imitated(precision, imitation, tokens, fault)), (fault, tokens)


@each_case
def test_a_kernel_that_quantizes_otherwise_is_rejected(precision, rounding, imitation):
    def quantizers(how):
        first = "mxfp8" if (precision, how.first) == ("mxfp4", "e8m0 blocks") else how.first
        return first, how.second, how.keeps == THROUGH_FP8

    for other in {how for each, _, how in CASES if each == precision}:
        reason = pool_of(precision, rounding).mismatch(*imitated(precision, other, 600))
        assert (reason is None) == (quantizers(other) == quantizers(imitation)), other


@each_case
def test_a_kernel_that_we_do_not_know_passes_too(precision, rounding, imitation):
    pool = pool_of(precision, *roundings_of("NewExperts", Precision(precision), e8m0=False))
    assert pool.mismatch(*imitated(precision, imitation, 600)) is None


@pytest.mark.parametrize("keeps", [FUSED, ("activation",), ("gemm1",), ("gemm1", "activation"), SILU_AND_MUL], ids=str)
def test_exactly_one_nvfp4_candidate_follows_each_path_between_the_gemms(keeps):
    problem, weights = layer_of("nvfp4")
    batch = synthetic_batch(problem, 64)
    out = Imitation("nvfp4", keeps=keeps).run(problem, weights, batch)
    errors = []
    for rounding in roundings_of("TrtLlmNvFp4ExpertsModular", Precision.NVFP4, e8m0=False):
        expected = reference_moe(problem, weights, batch, rounding=rounding)
        errors.append(float((out - expected).norm() / expected.norm()))
    least, second, *_ = sorted(errors)
    assert least < 0.005 and second > 0.015


def test_an_output_must_match_one_rounding_throughout():
    pool = pool_of("nvfp4", Rounding(), WEIGHT_ONLY)
    quantized, rows = imitated("nvfp4", Imitation("nvfp4"), 600)
    unquantized, _ = imitated("nvfp4", Imitation(), 600)
    assert [pool.mismatch(out, rows) for out in (unquantized, quantized, unquantized, quantized)] == [None] * 4
    assert "limit of 0.04" in pool.mismatch(torch.cat([quantized[:300], unquantized[300:]]), rows)


def test_requantizing_changes_a_checkpoints_weights_but_not_the_synthetic_ones():
    problem, weights = layer_of("fp8_block")
    requantized = Rounding(requantizes_weights=True)
    real = dequantize_weight(problem, weights.gate_up, 0)
    assert torch.equal(dequantize_weight(problem, weights.gate_up, 0, requantized), real)

    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    stored = Projection(**{name: part[None] for name, part in codec_of(problem).quantize(matrix).items()})
    change = dequantize_weight(problem, stored, 0, requantized) - dequantize_weight(problem, stored, 0)
    assert 0.015 < change.norm() / matrix.norm() < 0.04


def test_most_neighbouring_blocks_of_synthetic_weights_have_different_scales():
    problem = Problem(num_experts=1, top_k=1, hidden_size=1024, intermediate_size=512, precision="fp8_block")
    scales = synthetic_weights(problem).gate_up.scale.flatten()
    assert (scales != scales.roll(1)).float().mean() > 0.7


def test_every_candidate_of_every_vllm_class_has_a_reference():
    names = described_classes()
    assert len(names) > 25
    for precision in map(Precision, ("fp8", "fp8_block", "nvfp4", "mxfp4")):
        unknown = roundings_of("unknown", precision, e8m0=True)
        by_name = {name: roundings_of(name, precision, e8m0=True) for name in names}
        assert unknown not in by_name.values()
        problem, weights = layer_of(precision)
        for rounding in set().union(*by_name.values()):
            assert reference_moe(problem, weights, synthetic_batch(problem, 1), rounding=rounding).isfinite().all()


def test_a_rounding_that_the_format_lacks_is_refused():
    problem, weights = layer_of("nvfp4")
    with pytest.raises(InputError, match="No kernel takes MXFP4 inputs"):
        reference_moe(problem, weights, synthetic_batch(problem, 1), rounding=Rounding(inputs=Inputs.MXFP4))
