"""Counts the builds of whole tunes. No compiler runs: the engines' and the kernels' tests hold the keys to Triton's."""

import statistics

import pytest

from moe_autotune import Problem
from moe_autotune.backends import make_space
from moe_autotune.backends.space import Compiled
from moe_autotune.measure.roofline import Work
from tests.support import H100
from tests.tuning.scripted import Script, made_up_latency_us

QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)
DEEPSEEK = Problem(num_experts=256, top_k=8, hidden_size=7168, intermediate_size=2048, precision="fp8_block", ep_size=8)


@pytest.fixture(autouse=True)
def _without_routing_real_sizes(monkeypatch):
    """Only the roofline needs that, and no test here reads it."""
    monkeypatch.setattr("moe_autotune.tuning.device_tuner.layer_work", lambda *_: Work(1, 1))


def tune(folder, space, cap):
    script = Script(made_up_latency_us, compiled=lambda key: Compiled(1024, 0, 128))
    return script, script.tune(folder, cap=cap, spaces=[space], device=H100)


def built(script, space):
    """One key for each compilation, whether the pool or the meter would have made it."""
    keys = [space.builds(tactic, tokens)[index] for tactic, tokens, index in script.builds]
    launched = {key for tactic, tokens in script.launched() for key in space.builds(tactic, tokens)}
    return keys + list(launched - set(keys))


@pytest.mark.parametrize(
    ("backend", "problem", "most"), [("triton", QWEN, 350), ("triton", DEEPSEEK, 350), ("vllm_triton", QWEN, 480)]
)
def test_a_standard_tune_keeps_to_the_build_budget_and_builds_nothing_twice(tmp_path, backend, problem, most):
    space = make_space(backend, problem, H100)
    script, cache = tune(tmp_path, space, cap=8192)
    keys = built(script, space)
    assert len(set(keys)) == len(keys) <= most
    assert len(script.count("screen")) > 45 * len(cache.backends[backend].buckets)


def test_the_budget_costs_little_of_the_gain_and_a_resumed_run_decides_alike(tmp_path):
    space = make_space("triton", QWEN, H100)
    _, cache = tune(tmp_path / "bounded", space, cap=256)
    resumed, again = tune(tmp_path / "bounded", space, cap=256)
    assert (resumed.outcome.trials_run, again) == (0, cache)

    unbounded = type("Unbounded", (type(space),), {"builds_per_trial": 10**6})(QWEN, H100)
    _, best = tune(tmp_path / "unbounded", unbounded, cap=256)
    pairs = zip(cache.backends["triton"].winners, best.backends["triton"].winners, strict=True)
    ratio = statistics.geometric_mean(ours.latency_us / theirs.latency_us for ours, theirs in pairs)
    assert ratio < 1.02
