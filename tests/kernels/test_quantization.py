"""The number formats, against their definitions and against FlashInfer's own decoder."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import InputError, Precision, Problem
from moe_autotune.core.formats.rounding import pack_e2m1, round_to_e2m1, to_e4m3, unpack_e2m1
from moe_autotune.kernels.quantization import dequantize_weight, round_input
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.kernels.weights import Projection, check_weights, codec_of

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# Each format with the relative error that rounding a Gaussian matrix to it must stay below.
FORMATS = [
    ("fp32", False, 1e-7),
    ("fp16", False, 3e-4),
    ("bf16", False, 2e-3),
    ("fp8", False, 0.03),
    ("fp8", True, 0.03),
    ("fp8_block", False, 0.03),
    ("nvfp4", False, 0.10),
    ("mxfp4", False, 0.13),
]


def problem_of(precision, **changes):
    sizes = {"num_experts": 3, "top_k": 2, "hidden_size": 288, "intermediate_size": 72}
    return Problem(precision=precision, **{**sizes, **changes})


def random_matrix(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))


def test_e2m1_ties_go_to_the_even_code_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 7.0, 1e9])
    assert round_to_e2m1(values).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 6]
    assert round_to_e2m1(-values).tolist() == [0, -1, -1, -2, -2, -4, -4, -6, -6]


@given(st.floats(-8, 8, width=32))
def test_e2m1_rounds_to_a_nearest_value(value):
    rounded = float(round_to_e2m1(torch.tensor(value)))
    assert abs(rounded) in E2M1
    assert abs(rounded - value) == min(abs(sign * size - value) for size in E2M1 for sign in (1, -1))


def test_e2m1_puts_the_first_value_in_the_low_nibble():
    assert pack_e2m1(torch.tensor([0.5, -6.0, -1.0, 3.0])).tolist() == [0xF1, 0x5A]
    codes = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(unpack_e2m1(pack_e2m1(unpack_e2m1(codes))), unpack_e2m1(codes))


def test_e4m3_saturates():
    assert to_e4m3(torch.tensor([500.0, -1e9])).float().tolist() == [448, -448]


@pytest.mark.parametrize(("precision", "per_channel", "limit"), FORMATS)
def test_weights_survive_quantization_in_partial_blocks_too(precision, per_channel, limit):
    problem, matrix = problem_of(precision, per_channel=per_channel), random_matrix(200, 328)
    matrix[128:] *= 50  # so that a scale from the wrong block shows
    projection = Projection(**{name: tensor[None] for name, tensor in codec_of(problem).quantize(matrix).items()})
    error = dequantize_weight(problem, projection, 0) - matrix
    for rows in (slice(128), slice(128, None)):
        assert error[rows].norm() < limit * matrix[rows].norm()


@pytest.mark.parametrize(("precision", "group", "scale_type"), [("nvfp4", 16, 1), ("mxfp4", 32, 0)])
def test_fp4_weights_mean_what_flashinfer_takes_them_to(precision, group, scale_type):
    from flashinfer.quantization.fp4_quantization import _e2m1_and_ufp8sf_scale_to_float_cpu as decode

    problem = problem_of(precision)
    stored = synthetic_weights(problem).gate_up
    global_scale = None if stored.global_scale is None else stored.global_scale[1]
    theirs = decode(stored.weight[1], stored.scale[1].view(torch.uint8), global_scale, group, scale_type, False)
    torch.testing.assert_close(dequantize_weight(problem, stored, 1), theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("precision", "options", "input_scale", "group", "values", "expected"),
    [
        ("fp8", {}, 2.0, 2, [34.0, 1000.0], [32.0, 896.0]),  # 17 is a tie, and 500 saturates
        ("fp8", {"per_channel": True}, None, 2, [57.0, 1344.0], [60.0, 1344.0]),  # scale 3: 19 goes to 20
        ("fp8_block", {}, None, 128, [57.0, 1344.0], [60.0, 1344.0]),
        ("mxfp4", {}, None, 32, [57.0, 1344.0], [56.0, 1280.0]),  # scale 4: 14.25 goes to 14, and 336 to 320
        ("nvfp4", {}, 0.5, 16, [4.0, 9.2], [4.5, 9.0]),  # scale 3 * 0.5: 2.67 goes to 3, and 6.13 to 6
    ],
)
def test_input_rounding_worked_by_hand(precision, options, input_scale, group, values, expected):
    row = torch.zeros(2, group if group == 2 else 2 * group)
    row[0, [0, group - 1]] = torch.tensor(values)
    row[0, group:] = 1e6  # the next group's size must not matter
    projection = Projection(torch.empty(0), input_scale=input_scale and torch.tensor(input_scale))
    rounded = round_input(problem_of(precision, **options), projection, row)
    assert rounded[0, [0, group - 1]].tolist() == expected
    assert not rounded[1].any()


@pytest.mark.parametrize(("precision", "per_channel"), [case[:2] for case in FORMATS])
def test_synthetic_weights_are_valid_seeded_and_of_unit_gain(precision, per_channel):
    problem = problem_of(precision, per_channel=per_channel, has_bias=True)
    weights, again, other = (synthetic_weights(problem, seed=seed) for seed in (1, 1, 2))
    check_weights(problem, weights)
    real = [dequantize_weight(problem, each.gate_up, 2) for each in (weights, again, other)]
    assert torch.equal(real[0], real[1]) and not torch.equal(real[0], real[2])
    assert 0.7 < (synthetic_batch(problem, 64).hidden.float() @ real[0].T).std() < 1.4


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"input_scale": None}, "down needs .* input_scale"),
        ({"global_scale": torch.ones(2)}, r"global_scale is torch.float32 \[2\], but must be torch.float32 \[3\]"),
        ({"weight": torch.zeros(3, 288, 36, dtype=torch.int8)}, "must be torch.uint8"),
        ({"bias": torch.zeros(3, 288)}, "has a bias, which this problem does not take"),
        ({"input_scale": torch.ones((), device="meta")}, "is on meta"),
    ],
)
def test_wrong_weights_are_named(change, complaint):
    problem = problem_of(Precision.NVFP4)
    weights = synthetic_weights(problem)
    with pytest.raises(InputError, match=complaint):
        check_weights(problem, weights._replace(down=Projection(**{**weights.down.tensors(), **change})))
