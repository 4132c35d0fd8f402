"""Hidden states that an engine has already quantized, in Triton's interpreter."""

import dataclasses

import pytest
import torch

from moe_autotune.backends.triton.features import as_an_engine_quantizes
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.problem import Problem
from tests.interpreter import interpreted
from tests.kernels.triton.guard import run_guarded
from tests.support import H100

pytestmark = interpreted

BLOCK = Problem(num_experts=2, top_k=1, hidden_size=256, intermediate_size=32, precision="fp8_block")
TENSOR = dataclasses.replace(BLOCK, precision="fp8")
CHANNEL = dataclasses.replace(TENSOR, per_channel=True)
WIDE_TILES = {"up_block_n": 32, "down_block_n": 128}


@pytest.mark.parametrize(
    ("problem", "lay_out"),
    [
        pytest.param(BLOCK, lambda scale: scale, id="blocks by column"),
        pytest.param(BLOCK, torch.Tensor.contiguous, id="blocks by row"),
        pytest.param(CHANNEL, torch.flatten, id="a vector for the tokens"),
        pytest.param(TENSOR, lambda scale: scale.view(1, 1), id="one value"),
    ],
)
def test_every_layout_of_scales_matches_the_reference(problem, lay_out):
    space, weights, batch = TritonSpace(problem, H100), synthetic_weights(problem), synthetic_batch(problem, 3)
    batch.hidden[1, :128] /= 16  # so that a scale from the wrong place shows
    given = as_an_engine_quantizes(problem, weights, batch)
    given = given._replace(hidden_scale=lay_out(given.hidden_scale))
    expected = reference_moe(problem, weights, batch)
    if problem is TENSOR:
        weights.gate_up.input_scale.fill_(torch.nan)
    out = run_guarded(space, space.default(3).changed(WIDE_TILES), weights, given, 0)
    assert mismatch(problem, out, expected) is None
