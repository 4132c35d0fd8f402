import dataclasses
from unittest import mock

import pytest

from moe_autotune.backends.cpu.runner import CpuRunner
from moe_autotune.core.environment import describe_device
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.measure.trial import WrongResultError
from moe_autotune.selftest.rivals import RIVALS, time_sizes, timed_space
from tests.support import H100, made_up_cache

CPU = describe_device("cpu")
PROBLEM = Problem(num_experts=6, top_k=2, hidden_size=64, intermediate_size=32)


@pytest.mark.parametrize(
    "changes",
    [{}, {"ep_size": 2, "num_local_experts": 3, "has_bias": True}, {"activation": Activation("relu2", gated=False)}],
    ids=str,
)
def test_grouped_mm_passes_the_check_and_is_timed(changes):
    space = timed_space("grouped_mm", dataclasses.replace(PROBLEM, **changes), CPU)
    assert space.unsupported() is None
    latencies_us = time_sizes(space, [1, 40], "cpu")
    assert list(latencies_us) == [1, 40] and min(latencies_us.values()) > 0


def test_a_wrong_rival_is_not_timed():
    with mock.patch.object(CpuRunner, "run"), pytest.raises(WrongResultError, match="at 3 tokens"):
        time_sizes(timed_space("cpu", PROBLEM, CPU), [3], "cpu")


def test_a_cache_supplies_the_tactic():
    def other(space, tokens):
        return next(t for t in space.listing(tokens) if t != space.default(tokens) and "native" not in str(t))

    cache = made_up_cache(PROBLEM, CPU, "cpu", cap=4, choose=other)
    with mock.patch.object(CpuRunner, "run", autospec=True, side_effect=CpuRunner.run) as run:
        time_sizes(timed_space("cpu", PROBLEM, CPU), [3], "cpu", cache)
    assert {call.args[1] for call in run.call_args_list} == {cache.lookup(3)}


def test_a_rival_that_cannot_run_says_why():
    fp8 = dataclasses.replace(PROBLEM, hidden_size=256, intermediate_size=256, precision="fp8_block")
    spaces = [timed_space(name, fp8, H100) for name in RIVALS]
    reasons = [space.unsupported() or space.unavailable({"torch": "2.11", "triton": "3.6"}) for space in spaces]
    assert all(word in reason for word, reason in zip(["vllm", "flashinfer", "bf16"], reasons, strict=True))
