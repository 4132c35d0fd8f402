"""How many programs a GEMM launches. Too few still give the right result, only slowly."""

import dataclasses

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.backends import make_runner, make_space
from tests.support import H100

QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)


@pytest.mark.parametrize(("sm_count", "per_sm"), [(132, 1), (132, 2), (78, 1)])
def test_a_persistent_gemm_fills_every_sm(sm_count, per_sm):
    space = make_space("triton", QWEN, dataclasses.replace(H100, sm_count=sm_count))
    tactic = space.default(8192).changed({"up_persistent": per_sm, "down_persistent": per_sm})
    launches = make_runner(space, torch.device("meta")).layer(tactic).meta_launches(8192)
    _sort, up, down, _combine = launches
    assert up.grid == down.grid == (sm_count * per_sm, 1, 1)
