"""What a tactic must show before it replaces a default, and the time that may be spent on it."""

import dataclasses
import time

import pytest

from moe_autotune import Problem
from moe_autotune.backends import make_space
from moe_autotune.backends.cpu.space import CpuSpace
from moe_autotune.backends.space import Candidates
from moe_autotune.cache.selection import Results, choose
from moe_autotune.cache.wins import won_tactics
from moe_autotune.runtime.tactic_table import tuned_table
from tests.engines.contests import contest
from tests.support import CPU, H100
from tests.tuning.scripted import PROBLEM, Script

QWEN = Problem(num_experts=128, top_k=8, hidden_size=2048, intermediate_size=768)


def winners(cache):
    return [tactic.params["gemm"] for tactic in cache.tactics("cpu")]


def is_native(tactic, *_):
    return tactic.params["gemm"] == "native"


def test_a_tactic_that_wins_only_on_the_searchs_routings_loses(tmp_path):
    turns = []

    def by_routing(tactic, turn):
        turns.append((script.calls[-1][1], turn))
        return 3 if is_native(tactic) and turn >= 4 else 1

    script = Script(by_routing=by_routing)
    assert "native" not in winners(script.tune(tmp_path))
    screened, confirmed = ({turn for step, turn in turns if step == name} for name in ("screen", "sample"))
    assert (len(confirmed), confirmed & screened) == (32, set())


def test_a_tactic_that_is_slower_in_the_mean_loses_though_it_wins_most_rounds(tmp_path):
    script = Script(lambda tactic, _: 97 if is_native(tactic) else 100)
    script.by_routing = lambda tactic, turn: 1.55 if is_native(tactic) and turn % 4 == 0 else 1
    assert winners(script.tune(tmp_path)) == ["loop"] * 4


@pytest.mark.parametrize(("top_us", "low_us", "wins"), [(50, 106, False), (98, 104, False), (50, 103, True)])
def test_a_gain_at_the_top_must_not_be_lost_at_the_low_end(tmp_path, top_us, low_us, wins):
    script = Script(lambda tactic, tokens: 100 if not is_native(tactic) else low_us if tokens == 5 else top_us)
    assert winners(script.tune(tmp_path)) == ["native"] * 3 + ["native" if wins else "loop"]


def test_at_the_low_end_it_meets_the_engines_own_row_for_that_size(tmp_path, monkeypatch):
    space = make_space("vllm_triton", QWEN, H100)
    default, challenger, finer_row = list(space.listing(8))[:3]

    def candidates(self, tokens):
        return Candidates(finer_row if tokens == 5 else default, ((challenger.params,),))

    monkeypatch.setattr(type(space), "candidates", candidates)
    script = Script(lambda tactic, _: {default: 100, challenger: 80, finer_row: 60}[tactic])
    cache = script.tune(tmp_path, spaces=[space], device=H100)
    assert cache.tactics("vllm_triton") == (challenger, challenger, challenger, default)


def test_a_tactic_that_varies_from_run_to_run_wins_only_if_asked_or_the_default_varies_too(tmp_path):
    cache = Script(varies=is_native).tune(tmp_path / "plain")
    assert winners(cache) == ["grouped_mm"] * 4
    assert "differs from run to run" in cache.backends["cpu"].rejections[0].reason
    assert winners(Script(varies=is_native).tune(tmp_path / "asked", allows_varying=True)) == ["native"] * 4
    assert winners(Script(varies=lambda *_: True).tune(tmp_path / "all")) == ["native"] * 4


def test_an_earlier_winner_that_is_now_seen_to_vary_does_not_stay(tmp_path):
    Script().tune(tmp_path, effort="thorough")
    assert winners(Script(varies=is_native).tune(tmp_path, fresh=True, effort="quick")) == ["grouped_mm"] * 4


def test_a_default_that_should_repeat_and_does_not_is_a_wrong_result(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuSpace, "must_repeat", lambda self, tactic: True)
    cache = Script(varies=lambda tactic, _: not is_native(tactic)).tune(tmp_path, allows_varying=True)
    result = cache.backends["cpu"]
    assert all(winner.default_params["gemm"] == "native" for winner in result.winners)
    assert result.rejections[0].reason.startswith("wrong result")


@pytest.mark.parametrize("budget_s", range(3, 200, 14))
def test_no_trial_starts_after_the_time_budget(tmp_path, monkeypatch, budget_s):
    """Here each line of the journal takes a second."""
    script = Script()
    monkeypatch.setattr(
        time, "monotonic", lambda: sum(path.read_text().count("\n") for path in tmp_path.glob("*.jsonl"))
    )
    spaces = [make_space("cpu", dataclasses.replace(PROBLEM, top_k=top_k), CPU) for top_k in (1, 2)]
    script.tune(tmp_path, cap=512, spaces=spaces, time_budget_s=budget_s)
    assert time.monotonic() <= budget_s + 2  # a task's first default is finished, and its roofline written


def test_sizes_that_the_time_did_not_reach_are_served_by_their_own_defaults(tmp_path):
    space = make_space("triton", QWEN, H100)
    cache = Script(lambda *_: 10).tune(tmp_path, cap=4096, spaces=[space], device=H100, time_budget_s=1e-9)
    table = tuned_table(Results(cache, "triton"), H100)
    assert (cache.buckets, 4096 in table.buckets) == ((1,), True)
    assert list(table.tactics) == list(map(space.default, table.buckets))


def test_with_no_effort_only_defaults_are_timed_and_they_never_outrank_a_search(tmp_path):
    script = Script()
    unsearched = script.tune(tmp_path / "none", cap=16, effort="none")
    assert (winners(unsearched), len(script.count("screen"))) == (["loop"] * 5, 5)
    assert unsearched.backends["cpu"].cut_short == {1, 2, 4, 8, 16}
    searched = Results(Script().tune(tmp_path / "searched"), "cpu")
    assert choose([searched, Results(unsearched, "cpu", modified_ns=1)], unsearched.environment) is searched


@pytest.mark.parametrize(("factors", "wins"), [([0.9] * 4, True), ([0.9, 0.9, 0.9, 1.4], False)])
def test_our_kernels_meet_the_engines_routing_by_routing(factors, wins):
    """The routings differ by far more than the kernels do, as under wide expert parallelism."""
    cache = contest(QWEN, H100, "vllm", cap=1)
    theirs_us = [100.0, 200.0, 300.0, 400.0] * 8
    ours_us = [us * factor for us, factor in zip(theirs_us, factors * 8, strict=True)]
    backends = {}
    for name, routing_us, latency_us in (("triton", ours_us, 225), ("vllm_triton", theirs_us, 250)):
        (winner,) = cache.backends[name].winners
        winner = dataclasses.replace(winner, latency_us=latency_us, spread_us=140, routing_us=tuple(routing_us))
        backends[name] = dataclasses.replace(cache.backends[name], winners=(winner,))
    assert bool(won_tactics(dataclasses.replace(cache, backends=backends), "vllm_triton")) == wins
