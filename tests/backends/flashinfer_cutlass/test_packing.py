"""Packing and input quantization, by round trip and against FlashInfer's own helpers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.backends import make_space
from moe_autotune.backends.flashinfer_cutlass.inputs import quantize_fp8, quantize_mxfp8
from moe_autotune.backends.flashinfer_cutlass.packing import pack_weights, swizzle_scales
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.measure.peak_memory import peak_bytes
from tests.flashinfer_stand_in import PRECISIONS, gpu_for, numerics
from tests.flashinfer_stand_in.layers import BACKEND, problem_of


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8) if tensor.dim() < 2 else tensor.view(torch.uint8)


@given(st.integers(1, 3), st.integers(1, 300), st.integers(1, 13))
def test_flashinfer_unswizzles_our_scales(experts, rows, columns):
    from flashinfer.trace.templates.gemm import _unswizzle_batched_sf_128x4

    scales = torch.randint(1, 256, (experts, rows, columns), generator=torch.Generator().manual_seed(rows)).byte()
    swizzled = swizzle_scales(scales)
    assert torch.equal(_unswizzle_batched_sf_128x4(swizzled, experts, rows, columns), scales)
    assert torch.equal(swizzled[-1].flatten()[numerics.swizzled_offsets(torch.arange(rows), columns)], scales[-1])
    assert swizzled.count_nonzero() == scales.numel()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_up_rows_come_first_and_each_half_is_padded_on_its_own(precision):
    intermediate = 128 if precision == "fp8_block" else 36
    problem = problem_of(precision, hidden_size=100, intermediate_size=intermediate, has_bias=True)
    weights = synthetic_weights(problem)
    packed = pack_weights(problem, weights)
    for given_tensor, name in ((weights.gate_up.weight, "weights"), (weights.gate_up.bias[..., None], "biases")):
        source = raw(given_tensor)
        result = raw(packed[f"fc1_expert_{name}"].unsqueeze(-1).flatten(2))
        up, gate = (half[:, :intermediate, : source.shape[2]] for half in result.chunk(2, 1))
        assert torch.equal(torch.cat([gate, up], 1), source)
        assert result.count_nonzero() == source.count_nonzero()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_consume_packs_in_place_and_otherwise_nothing_is_changed(precision):
    problem = problem_of(precision, has_bias=True)
    weights = synthetic_weights(problem)
    copied = pack_weights(problem, weights)
    for name, tensor in synthetic_weights(problem).tensors().items():
        assert torch.equal(raw(weights.tensors()[name]), raw(tensor))
    consumed = pack_weights(problem, weights, consume=True)
    assert consumed["fc1_expert_weights"].data_ptr() == weights.gate_up.weight.data_ptr()
    assert consumed["fc2_expert_weights"].data_ptr() == weights.down.weight.data_ptr()
    assert consumed.keys() == copied.keys()
    assert all(torch.equal(raw(consumed[name]), raw(copied[name])) for name in copied)


@pytest.mark.parametrize("hidden", [256, 260])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_packing_stays_within_its_estimate(precision, hidden):
    problem = problem_of(precision, hidden_size=hidden)
    weights = synthetic_weights(problem)
    peak = peak_bytes(lambda: pack_weights(problem, weights, consume=True), torch.device("cpu"))
    assert 0 < peak <= make_space(BACKEND, problem, gpu_for(precision)).packing_bytes()


def test_mxfp8_input_is_exact_for_every_finite_bf16():
    values = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    hidden = torch.zeros(len(values), 32, dtype=torch.bfloat16)
    hidden[:, 3], hidden[:, 20] = -values, values * 0.3
    out, exponents = torch.empty_like(hidden, dtype=torch.float8_e4m3fn), torch.empty(len(values), 1, dtype=torch.uint8)
    quantize_mxfp8(hidden, out, exponents, torch.empty(2 * hidden.numel(), dtype=torch.uint8))
    expected, expected_exponents = numerics.quantize_mxfp8(hidden)
    assert torch.equal(exponents, expected_exponents)
    assert torch.equal(out.float(), expected.float())


def test_fp8_input_is_rounded_once_and_saturates():
    hidden = 200 * torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.empty_like(hidden, dtype=torch.float8_e4m3fn)
    quantize_fp8(hidden, torch.tensor(0.731), out, torch.empty(4 * hidden.numel(), dtype=torch.uint8))
    expected = (hidden.float() / torch.tensor([0.731])).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(out.float(), expected.float())
