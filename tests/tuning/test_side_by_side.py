import dataclasses
from unittest import mock

import pytest
import torch

from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.core.environment import Environment, describe_device
from moe_autotune.core.errors import InputError, UnavailableError
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.measure.trial import WrongResultError
from moe_autotune.tuning.side_by_side import OURS, RIVALS, contender_unavailable, time_contender
from tests.support import H100, made_up_cache

CPU = torch.device("cpu")
PROBLEM = Problem(num_experts=6, top_k=2, hidden_size=64, intermediate_size=32)


@pytest.mark.parametrize(
    "changes",
    [{}, {"ep_size": 2, "num_local_experts": 3, "has_bias": True}, {"activation": Activation("relu2", gated=False)}],
    ids=str,
)
def test_grouped_mm_passes_the_check_and_is_timed(changes):
    timings = list(time_contender("grouped_mm", dataclasses.replace(PROBLEM, **changes), [1, 40], CPU))
    assert [timing.tokens for timing in timings] == [1, 40]
    assert all(timing.latency_us > 0 for timing in timings)


def test_a_wrong_peer_is_not_timed():
    with mock.patch.object(CpuRunner, "run"), pytest.raises(WrongResultError, match="cpu at 3 tokens"):
        list(time_contender("cpu", PROBLEM, [3], CPU))


def test_a_cache_supplies_the_tactic():
    def other(space, tokens):
        return next(t for t in space.listing(tokens) if t != space.default(tokens) and "native" not in str(t))

    cache = made_up_cache(PROBLEM, describe_device(CPU), "cpu", cap=4, choose=other)
    with mock.patch.object(CpuRunner, "run", autospec=True, side_effect=CpuRunner.run) as run:
        list(time_contender("cpu", PROBLEM, [3], CPU, cache))
    assert {call.args[1] for call in run.call_args_list} == {cache.lookup(3)}


def test_a_peer_that_cannot_run_says_why():
    bare = Environment(H100, {"torch": "2.11", "triton": "3.6", "triton_kernels": "0"})
    fp8 = dataclasses.replace(PROBLEM, hidden_size=256, intermediate_size=256, precision="fp8_block")
    assert contender_unavailable(OURS, fp8, CPU, bare) is None
    reasons = [contender_unavailable(name, fp8, CPU, bare) for name in RIVALS]
    assert all(word in reason for word, reason in zip(["vllm", "flashinfer", "bf16"], reasons, strict=True))
    with pytest.raises(UnavailableError, match="cuda devices only"):
        list(time_contender(OURS, PROBLEM, [1], CPU))
    with pytest.raises(InputError, match="Did you mean grouped_mm"):
        contender_unavailable("grouped-mm", PROBLEM, CPU)
