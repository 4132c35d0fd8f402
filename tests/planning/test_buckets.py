from pathlib import Path

import pytest

from moe_autotune.core.units import MIB
from moe_autotune.planning.fit.buckets import plan_buckets, tuning_bytes
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from moe_autotune.tuning.layer_setup import layer_space


def space_of(line, backend):
    job = read_job({"server_args": line}, Path())
    return make_plan(job, job.gpu).tuning.backends[backend].space


@pytest.mark.parametrize(
    ("line", "backend", "reserved_mib"),
    [
        ("qwen3-30b-a3b --gpu H100", "vllm_triton", 956),
        ("qwen3-30b-a3b --gpu H100", "flashinfer_cutlass", 976),
    ],
)
def test_tuning_covers_what_the_real_allocator_reserved(line, backend, reserved_mib):
    """With torch 2.11 and expandable segments on the stand-in GPU, at 8,192 tokens and beside the weights."""
    assert reserved_mib * MIB <= tuning_bytes(space_of(line, backend), 8192) < 1.1 * reserved_mib * MIB


def test_a_piece_leaves_room_for_flashinfers_own_tensor_which_is_not_in_the_buffer():
    space = space_of("qwen3-235b-a22b --gpu H100", "flashinfer_cutlass")
    buffer_bytes, score_bytes = space.workspace_bytes(8192), 4 * 128 * 8192
    assert buffer_bytes == space.call_memory().workspace_bytes(8192)
    assert plan_buckets(space, 1, 8192, buffer_bytes + score_bytes - 1).piece_tokens == 4096
    assert plan_buckets(space, 1, 8192, buffer_bytes + score_bytes).piece_tokens == 8192


def test_a_budget_without_room_to_pack_the_weights_tunes_nothing():
    """vLLM's layer copies the weights twice as it loads them, and one token needs far less than that."""
    job = read_job({"server_args": "mixtral-8x7b --gpu H100"}, Path())
    (problem,) = job.problems()
    space = layer_space(job, "triton", problem, job.gpu)
    assert not plan_buckets(space, 1, 1, budget_bytes=2 * problem.weight_bytes).buckets
    assert plan_buckets(space, 1, 1, budget_bytes=3 * problem.weight_bytes).buckets == (1,)
