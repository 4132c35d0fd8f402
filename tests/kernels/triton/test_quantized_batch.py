"""Hidden states that an engine has already quantized, in Triton's interpreter."""

import dataclasses

import pytest
import torch

from moe_autotune.backends.triton.features import as_an_engine_quantizes
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from tests.interpreter import interpreted, repair_interpreter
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


def run(problem, weights, batch):
    repair_interpreter()
    runner, tokens = TritonRunner(TritonSpace(problem, H100), torch.device("cpu")), len(batch.topk_ids)
    out = torch.full((tokens, problem.hidden_size), torch.nan, dtype=torch.bfloat16)
    workspace = torch.empty(runner.workspace_bytes(tokens), dtype=torch.uint8)
    runner.run(runner.space.default(tokens).changed(WIDE_TILES), runner.pack(weights), batch, out, workspace, 0)
    return out


def test_a_piece_of_a_strided_view_gives_the_same_bits():
    weights = synthetic_weights(BLOCK)
    whole = as_an_engine_quantizes(BLOCK, weights, synthetic_batch(BLOCK, 3))
    view = torch.cat([whole.hidden, whole.hidden], dim=1)[:, :256]
    piece = whole._replace(hidden=view).rows(slice(1, 3))
    assert torch.equal(run(BLOCK, weights, piece), run(BLOCK, weights, whole)[1:])


@pytest.mark.parametrize(
    ("problem", "field", "value", "reason"),
    [
        (BLOCK, "hidden_scale", torch.ones(2, 3), r"must be torch.float32 \[3, 2\]"),
        (BLOCK, "hidden_scale", torch.ones(3, 2, dtype=torch.int32), "is torch.int32"),
        (CHANNEL, "hidden_scale", torch.ones(2), r"\[3, 1\]"),
        (TENSOR, "hidden_scale", torch.ones(3, 1), "with one value"),
        (BLOCK, "hidden", torch.ones(3, 256, dtype=torch.bfloat16), "hidden must be torch.float8_e4m3fn"),
        (dataclasses.replace(BLOCK, precision="bf16"), "hidden_scale", torch.ones(1), "need FP8 weights"),
    ],
)
def test_what_the_kernels_would_misread_is_refused(problem, field, value, reason):
    batch = as_an_engine_quantizes(BLOCK, None, synthetic_batch(BLOCK, 3))
    with pytest.raises(InputError, match=reason):
        run(problem, synthetic_weights(problem), batch._replace(**{field: value}))


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (4096, 4)])
def test_nothing_quantizes_the_hidden_states_again(tokens, launches):
    runner = TritonRunner(TritonSpace(BLOCK, H100), torch.device("meta"))
    layer = runner.layer(runner.space.default(tokens), quantized_hidden=True)
    assert len(layer.meta_launches(tokens)) == launches
