"""The parameters that a tactic leaves out at their defaults: their spelling and limits, and where they are tried."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import TacticCache
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.tuning.settings import DenyRule
from tests.backends.triton.test_space import QWEN, spaces
from tests.support import H100

B200 = dataclasses.replace(H100, arch=100, sm_count=148)
NARROW = Problem(num_experts=256, top_k=8, hidden_size=7168, intermediate_size=256, precision="fp8_block", tp_size=8)
MIXTRAL = Problem(num_experts=8, top_k=2, hidden_size=4096, intermediate_size=14336)
RELEASED = sorted((Path(__file__).parents[2] / "formats" / "version_1").glob("invented-*.cache.json"))


def triton_release(*release):
    return mock.patch("moe_autotune.backends.triton.compiler.triton_release", return_value=release)


def offered_options(problem, device, tokens):
    space = TritonSpace(problem, device)
    names = {name for tactic in space.listing(tokens) for name in tactic.params}
    return names - space.default(tokens).params.keys()


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_a_released_tactic_is_admitted_and_spelt_as_it_was(path):
    cache = TacticCache.load(path)
    space = cache.space("triton")
    for tokens, tactic in zip(cache.backends["triton"].buckets, cache.tactics("triton"), strict=True):
        assert space.rejects(tactic, tokens) is None
        assert space.tactic(space.schedule(tactic)) == tactic
        assert space.default(tokens).params.keys() == tactic.params.keys()


@given(spaces(), st.sampled_from([1, 4, 700, 8192]), st.randoms(use_true_random=False))
def test_whatever_search_reaches_has_one_spelling(space, tokens, random):
    candidates = space.candidates(tokens)
    tactic = candidates.default
    for stage in candidates.stages * 2:  # a bucket starts from its neighbour's winners
        if not space.rejects(changed := tactic.changed(random.choice(stage)), tokens):
            tactic = changed
            assert space.tactic(space.schedule(tactic)) == tactic


@pytest.mark.parametrize(
    ("problem", "device", "tokens", "options"),
    [
        (NARROW, H100, 1, {"up_split_k", "late_wait"}),
        (NARROW, H100, 64, {"late_wait"}),
        (MIXTRAL, H100, 1, {"down_split_k", "late_wait"}),
        (MIXTRAL, H100, 8192, {"down_flatten"}),
        (QWEN, H100, 4096, {"down_flatten", "down_subtiles", "down_tma_store"}),
        (MIXTRAL, B200, 8192, {"down_flatten", "up_warp_specialize", "down_warp_specialize"}),
        (QWEN, dataclasses.replace(H100, arch=80), 8192, set()),
    ],
)
def test_each_option_is_offered_only_where_it_can_pay(problem, device, tokens, options):
    with triton_release(3, 9):
        assert offered_options(problem, device, tokens) == options


def test_a_narrow_shard_is_offered_no_atomics():
    offered = offered_options(NARROW, H100, 8192)
    assert "up_scales_ahead" in offered
    assert "fused_combine" not in offered


def test_a_released_cache_opens_whole_and_its_winner_with_atomics_gives_way_to_the_default(tmp_path):
    record = json.loads(RELEASED[0].read_text())
    top = record["backends"]["triton"]["winners"][-1]
    top["params"]["fused_combine"] = True
    (path := tmp_path / RELEASED[0].name).write_text(json.dumps(record))
    cache, unchanged = TacticCache.load(path), TacticCache.load(RELEASED[0])
    assert cache.backends["triton"].winners[-1].params == top["params"]
    assert list(cache.tactics("triton")) == [
        *unchanged.tactics("triton")[:-1],
        cache.space("triton").default(top["tokens"]),
    ]


def test_an_old_triton_is_offered_and_serves_only_what_it_can_build():
    runner = TritonRunner(TritonSpace(QWEN, B200), torch.device("meta"))
    with triton_release(3, 9):
        newest = list(runner.space.listing(8192))
        assert not any(map(runner.cannot_run, newest))
    with triton_release(3, 6):
        assert "warp_specialize needs Triton 3.8 or later" in map(runner.cannot_run, newest)
        for stage in runner.candidates(8192).stages:
            assert not any(runner.cannot_run(newest[1].changed(change)) for change in stage)


@pytest.mark.parametrize(
    ("changes", "tokens", "reason"),
    [
        ({"up_split_k": 3}, 1, "up_split_k is 3"),
        ({"up_split_k": 4}, 16, None),
        ({"up_split_k": 4}, 32, "is for fewer tokens"),
        ({"down_split_k": 2, "down_block_k": 256}, 1, "must divide 768"),
        ({"late_wait": True}, 1, "late_wait needs pdl"),
        ({"down_tma_store": True}, 64, "down_block_m >= 64"),
        ({"down_tma_store": True, "down_block_m": 64, "up_split_k": 2}, 8, "same part of the workspace"),
        ({"down_subtiles": 4, "down_block_n": 64}, 8192, "32 of down_block_n"),
        ({"down_flatten": False}, 8192, "needs down_persistent"),
        ({"up_scales_ahead": True}, 8192, "parameters must be"),
        ({"up_warp_specialize": True}, 8192, "parameters must be"),
    ],
)
def test_rejections_say_why(changes, tokens, reason):
    space = TritonSpace(QWEN, H100)
    rejection = space.rejects(space.default(tokens).changed(changes), tokens)
    assert reason in rejection if reason else rejection is None


def test_a_deny_rule_can_name_an_option():
    space, rule = TritonSpace(NARROW, H100), DenyRule.parse("triton:up_scales_ahead=true")
    rule.check([space])
    assert rule.can_match(list(space.listing(8192)))
    with pytest.raises(InputError, match="up_scales_ahead"):
        DenyRule.parse("up_scale_ahead=true").check([space])


@given(spaces(), st.integers(1, 200))
def test_partial_sums_that_are_admitted_fit_in_every_smaller_batch(space, tokens):
    for gemm in space.gemms:
        for splits in gemm.options.get("split_k", ()):
            if gemm.has_room_for(splits, tokens):
                assert all(gemm.has_room_for(splits, fewer) for fewer in range(1, tokens))
