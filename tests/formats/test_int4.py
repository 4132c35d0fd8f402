"""int4 weights mean what vLLM's own unpacking takes them to, in each checkpoint's layout."""

import pytest
import torch

from moe_autotune import InputError, Problem
from moe_autotune.core.formats.int4.checkpoints import to_awq, to_gptq
from moe_autotune.core.records import from_record, to_record
from moe_autotune.kernels.quantization import dequantize_weight
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.kernels.weights import Projection, check_weights, codec_of

SIZES = {"num_experts": 2, "top_k": 1, "hidden_size": 256, "intermediate_size": 24}
GROUP_SIZES = [32, 128, -1]


def one_matrix(group_size):
    """Its stored weight and scale, and its real values [N, K]."""
    problem = Problem(precision="int4", int4_group_size=group_size, **SIZES)
    weights = synthetic_weights(problem)
    check_weights(problem, weights)
    stored = weights.gate_up
    assert stored.scale.shape == (2, 48, {32: 8, 128: 2, -1: 1}[group_size])
    return stored.weight[1], stored.scale[1], dequantize_weight(problem, stored, 1)


def unpacked_by_vllm(words, dim):
    from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32
    from vllm.scalar_type import scalar_types

    return unpack_quantized_values_into_int32(words, scalar_types.uint4b8, packed_dim=dim)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_the_stored_form_is_that_of_compressed_tensors(group_size):
    weight, scale, real = one_matrix(group_size)
    steps = unpacked_by_vllm(weight, dim=1) - 8
    assert (steps.min(), steps.max()) == (-8, 7)
    assert torch.equal(steps * scale.float().repeat_interleave(256 // scale.shape[1], 1), real)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_gptq_tensors_hold_the_same_values(group_size):
    weight, scale, real = one_matrix(group_size)
    tensors = to_gptq(weight, scale, group_size)
    groups = tensors["g_idx"].long()
    zeros = unpacked_by_vllm(tensors["qzeros"], dim=1) + 1
    steps = unpacked_by_vllm(tensors["qweight"], dim=0) - zeros[groups]
    assert torch.equal(steps * tensors["scales"].float()[groups], real.T)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_awq_tensors_are_what_vllm_would_pack(group_size):
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    weight, scale, _ = one_matrix(group_size)
    tensors = to_awq(weight, scale)
    groups = scale.shape[1]
    assert torch.equal(tensors["qweight"], awq_pack(unpacked_by_vllm(weight, dim=1).T, 4, 256, 48))
    assert torch.equal(tensors["qzeros"], awq_pack(torch.full((groups, 48), 8), 4, groups, 48))
    assert torch.equal(tensors["scales"], scale.T)


def test_quantizing_moves_no_weight_by_more_than_half_a_step():
    problem = Problem(precision="int4", **SIZES)
    matrix = torch.randn(5, 72, generator=torch.Generator().manual_seed(0))
    matrix[:, 64:] *= 50  # a short last group
    stored = Projection(**{name: part[None] for name, part in codec_of(problem).quantize(matrix).items()})
    error = (dequantize_weight(problem, stored, 0) - matrix).abs()
    step = stored.scale[0].float().repeat_interleave(32, 1)[:, :72]
    assert (error <= 0.53 * step).all()  # the scale is itself rounded to bf16


def test_the_group_size_is_recorded_only_where_it_is_not_the_default():
    plain = Problem(precision="int4", **SIZES)
    wide = Problem(precision="int4", int4_group_size=128, **SIZES)
    assert Problem(precision="int4", int4_group_size=32, **SIZES) == plain
    assert "int4_group_size" not in to_record(plain)
    assert from_record(Problem, to_record(wide)) == wide != plain
    assert (plain.expert_bytes, wide.expert_bytes) == (9216 + 1152, 9216 + 288)


@pytest.mark.parametrize(("precision", "group_size"), [("bf16", 128), ("int4", -2), ("int4", "128")])
def test_a_wrong_group_size_is_named(precision, group_size):
    with pytest.raises(InputError, match="int4_group_size"):
        Problem(precision=precision, int4_group_size=group_size, **SIZES)
