"""A winner gives way only to one that is at least as well founded."""

from dataclasses import replace
from itertools import pairwise

import pytest

from moe_autotune import TacticCache
from moe_autotune.cache import Rejection
from moe_autotune.cache.store import store_results
from moe_autotune.tuning.settings import EFFORTS
from tests.support import CPU, TINY, made_up_cache

DEFAULT = made_up_cache(TINY, CPU, "cpu", 4)
ALL = "1 2 4"


def store(folder, gemm=None, cap=4, rejections=(), allows=lambda tactic: True, **settings):
    """Each bucket's winner afterwards, and the settings. Without `gemm`, this run found only the default."""
    result = made_up_cache(TINY, CPU, "cpu", cap).backends["cpu"]
    winners = tuple(replace(each, params={"gemm": gemm} if gemm else each.params) for each in result.winners)
    settings = {"effort": "standard", "routing": "balanced", **settings}
    result = replace(result, winners=winners, settings=settings, rejections=rejections)
    path, _ = store_results(folder, TINY, DEFAULT.environment, {"cpu": result}, allows=allows)
    stored = TacticCache.load(path).backends["cpu"]
    return [winner.params["gemm"] for winner in stored.winners], stored.settings


@pytest.mark.parametrize("routing", ["balanced", "power-law:1.2"])
@pytest.mark.parametrize("earlier_cut_short", ["", ALL])
def test_defaults_that_were_never_searched_replace_no_winner(tmp_path, routing, earlier_cut_short):
    store(tmp_path, "native", cut_short=earlier_cut_short)
    winners, settings = store(tmp_path, cut_short=ALL, routing=routing)
    assert winners == ["native"] * 3
    assert (settings["routing"], settings.get("cut_short", "")) == ("balanced", earlier_cut_short)


def test_a_winner_that_had_to_repeat_stays_where_it_may_vary_but_not_the_reverse(tmp_path):
    store(tmp_path, "native")
    assert store(tmp_path, cut_short=ALL, allow_varying="true")[0] == ["native"] * 3
    store(tmp_path, "upcast", allow_varying="true")
    assert store(tmp_path, "native", effort="quick")[0] == ["native"] * 3


def test_finished_buckets_replace_theirs_unless_that_would_mix_routings(tmp_path):
    store(tmp_path, "native")
    assert store(tmp_path, "upcast", cut_short="4", routing="power-law:1.2")[0] == ["native"] * 3
    assert store(tmp_path, "upcast", cut_short="4")[0] == ["upcast", "upcast", "native"]


def test_each_bucket_remembers_how_it_was_searched(tmp_path):
    store(tmp_path, "native", cap=2, effort="thorough")
    assert store(tmp_path, "upcast", cap=8, effort="quick", cut_short="8")[1]["cut_short"] == "8"
    assert store(tmp_path, "upcast", cap=4, effort="quick")[1]["cut_short"] == "8"
    assert store(tmp_path, "grouped_mm", cap=8)[0] == ["native", "native", "grouped_mm", "grouped_mm"]


@pytest.mark.parametrize(("first_cap", "second_cap"), [(3, 4), (4, 3)])
def test_a_cap_between_two_buckets_costs_no_size_its_winner(tmp_path, first_cap, second_cap):
    store(tmp_path, "native", cap=first_cap)
    store(tmp_path, cap=second_cap, cut_short="1 2 3 4")
    assert TacticCache.load(next(tmp_path.glob("*.cache.json"))).lookup(3).params["gemm"] == "native"


def test_every_effort_outranks_those_with_fewer_trials(tmp_path):
    efforts = sorted(EFFORTS, key=lambda name: (EFFORTS[name] is None, EFFORTS[name]))
    for lower, higher in pairwise(efforts):
        assert store(tmp_path, "native", effort=higher)[0] == ["native"] * 3
        assert store(tmp_path, "upcast", effort=lower)[0] == ["native"] * 3


def test_a_winner_that_is_denied_or_has_failed_goes_even_for_a_default(tmp_path):
    failure = Rejection(1, {"gemm": "native"}, "wrong result: on purpose")
    for ruling_out in ({"rejections": (failure,)}, {"allows": lambda tactic: tactic.params["gemm"] != "native"}):
        store(tmp_path, "native")
        assert "native" not in store(tmp_path, cut_short=ALL, **ruling_out)[0]


@pytest.mark.parametrize("other", [{"routing": "power-law:1.2", "effort": "quick"}, {"server": "b", "cut_short": ALL}])
def test_a_further_search_that_answers_another_question_is_kept_as_a_copy(tmp_path, other):
    store(tmp_path, "native")
    (path,) = tmp_path.glob("*.cache.json")
    before = path.read_text()
    assert store(tmp_path, "upcast", **other)[0] == ["upcast"] * 3
    assert [copy.read_text() for copy in tmp_path.glob("*.kept-*")] == [before]
