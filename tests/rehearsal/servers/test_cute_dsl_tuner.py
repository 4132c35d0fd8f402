"""FlashInfer's tuner over its CuTe-DSL kernel, which only this environment has."""

import sys

import pytest
import torch

from moe_autotune import Problem
from moe_autotune.backends import make_runner, make_space
from moe_autotune.core.environment import describe_device
from moe_autotune.kernels.synthetic import synthetic_weights
from tests.rehearsal.scenario import output_of

pytestmark = [pytest.mark.rehearsal, pytest.mark.slow, pytest.mark.usefixtures("stand_in_log")]


def test_it_tunes_a_batch_that_grows_an_expandable_segment_twice():
    output_of(
        sys.executable,
        "-m",
        "tests.rehearsal.servers.test_cute_dsl_tuner",
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )


if __name__ == "__main__":
    problem = Problem(num_experts=8, top_k=8, hidden_size=1024, intermediate_size=256)
    space = make_space("vllm_layer_flashinfer_cutedsl", problem, describe_device("cuda"))
    runner = make_runner(space, torch.device("cuda", 0))
    runner.prepare()
    runner.pack(synthetic_weights(problem, "cuda"))
    for tokens in (4096, 8192):
        assert not runner.candidates(tokens).doubt
