import dataclasses
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import InputError, Problem
from moe_autotune.measure.roofline import Roofline, Work, layer_work, rate_over_bf16
from moe_autotune.measure.routing import Routing, fresh_routing, route, routing_turns
from moe_autotune.measure.routing_reader import MAX_TRACE_BYTES, read_routing
from tests.support import B200, H100, TINY

WIDE = Problem(num_experts=128, top_k=8, hidden_size=64, intermediate_size=64)
TRACE = ((3, 1), (0, 7), (3, 2))


def loads(problem, routing, tokens, seed=0):
    return torch.bincount(route(problem, routing, tokens, seed).flatten(), minlength=problem.num_experts)


@given(st.integers(8, 40), st.integers(1, 8), st.integers(1, 8), st.integers(1, 99), st.sampled_from([None, 0, 1.2, 4]))
def test_routes_are_valid_repeatable_and_load_the_timed_rank_most(experts, top_k, ep_size, tokens, exponent):
    problem = dataclasses.replace(TINY, num_experts=experts, top_k=top_k, ep_size=ep_size, num_local_experts=0)
    ids = route(problem, Routing(exponent), tokens, seed=tokens)
    assert torch.equal(ids, route(problem, Routing(exponent), tokens, seed=tokens))
    assert all(len(set(row)) == top_k and 0 <= min(row) <= max(row) < experts for row in ids.tolist())
    firsts = map(problem.first_expert, problem.ep_ranks)
    rank_loads = [int(((ids >= first) & (ids < first + problem.num_local_experts)).sum()) for first in firsts]
    assert rank_loads[0] == max(rank_loads)


def test_balanced_is_even_and_the_default_power_law_is_skewed():
    assert set(loads(WIDE, Routing(exponent=None), 4096).tolist()) == {256}
    assert 4 < loads(WIDE, Routing(), 4096).max() / 256 < 6


@pytest.mark.parametrize("tokens", [1, 3, 16, 100])
def test_balanced_loads_the_ranks_evenly_at_any_size(tokens):
    problem = dataclasses.replace(WIDE, ep_size=8, num_local_experts=0)
    assert loads(problem, Routing(exponent=None), tokens).view(8, -1).sum(1).tolist() == [tokens] * 8


def test_a_trace_is_replayed_and_must_fit_the_model():
    problem = dataclasses.replace(TINY, num_experts=8, top_k=2, num_local_experts=0)
    assert loads(problem, Routing(trace=TRACE), 6).tolist() == [2, 2, 2, 4, 0, 0, 0, 2]
    with pytest.raises(InputError, match=r"Token 2 .* below 4"):
        Routing(trace=TRACE).check(dataclasses.replace(problem, num_experts=4, num_local_experts=0))


@pytest.mark.parametrize(
    "content",
    [
        b"3,1\n0,7\n3,2",
        b'\xef\xbb\xbfExpert_0;Expert_1\r\n"3";"1"\r\n\r\n0; 7\r\n3;2\r\n',
        "3\t1\n0\t7\n3\t2\n".encode("utf-16"),
        b"# from numpy\n3.000e+00 1.000e+00\n0.000e+00 7.000e+00\n3.0 2.0\n",
        b"[3, 1]\n[0, 7]\n[3, 2]\n",
        json.dumps(TRACE, indent=2).encode(),
    ],
)
def test_traces_read_however_they_were_saved(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    assert read_routing("trace", tmp_path).trace == TRACE


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "no expert ids"), ("1,2\n3,x", "Row 2"), ("1,-2", "Row 1"), ("#REF!,1", "Row 1"), ("[[1,", "not valid JSON")],
)
def test_bad_traces_are_refused(tmp_path, content, words):
    (tmp_path / "trace").write_text(content)
    with pytest.raises(InputError, match=words):
        read_routing("trace", tmp_path)


def test_names_and_limits(tmp_path):
    assert [str(read_routing(name, tmp_path)) for name in ("Balanced", "power_law", "POWER-LAW: 1.2")] == [
        "balanced",
        "power-law:0.5",
        "power-law:1.2",
    ]
    (tmp_path / "large").write_bytes(b"1" * (MAX_TRACE_BYTES + 1))
    for name, words in (("zipf", "must be balanced"), ("power-law:9", "from 0 to 4"), ("large", "limit of 8.0 MiB")):
        with pytest.raises(InputError, match=words):
            read_routing(name, tmp_path)


def test_the_roofline_counts_active_experts_and_takes_the_slower_bound():
    work = layer_work(WIDE, Routing(exponent=None), tokens=2, seed=0)
    assert work == Work(flops=2 * 16 * 3 * 64 * 64, moved_bytes=16 * 3 * 64 * 64 * 2 + 2 * 2 * 64 * 2)
    assert Roofline(bytes_per_s=1e6, flops_per_s=1e9).latency_us(work) == pytest.approx(work.moved_bytes)
    assert Roofline(bytes_per_s=1e9, flops_per_s=1e6).latency_us(work) == pytest.approx(work.flops)


@pytest.mark.parametrize(
    ("precision", "on_hopper", "on_blackwell"), [("fp8", 2, 2), ("mxfp4", 1, 2), ("nvfp4", 1, 4), ("int4", 1, 1)]
)
def test_the_roofline_counts_on_the_tensor_cores_that_the_gpu_has(precision, on_hopper, on_blackwell):
    problem = dataclasses.replace(WIDE, precision=precision)
    assert (rate_over_bf16(problem, H100), rate_over_bf16(problem, B200)) == (on_hopper, on_blackwell)


@pytest.mark.parametrize(("ep_size", "ratio"), [(8, 1.5), (32, 4.4)])
def test_a_call_of_only_local_tokens_has_more_rows_for_each_expert(ep_size, ratio):
    gathered = Problem(num_experts=256, top_k=8, hidden_size=8, intermediate_size=8, ep_size=ep_size)
    sent = dataclasses.replace(gathered, only_local_tokens=True)
    local = route(sent, Routing(exponent=0), 2048, seed=0) < sent.num_local_experts
    assert local.shape == (2048, 8) and local.any(1).all()
    assert int(local.sum()) / (2048 * 8 / ep_size) == pytest.approx(ratio, rel=0.03)


@pytest.mark.parametrize("ep_size", [1, 8])
def test_fresh_routings_differ_from_each_other_and_are_as_skewed_as_the_searchs(ep_size):
    problem = Problem(num_experts=128, top_k=8, hidden_size=64, intermediate_size=32, ep_size=ep_size)
    searched = list(routing_turns(problem, Routing(), 2048, seed=0))
    fresh = [fresh_routing(problem, Routing(), 2048, turn, seed=0) for turn in range(4, 12)]
    assert len({str(ids[:4].tolist()) for ids in searched + fresh}) == 12
    assert all(len(set(row)) == 8 for row in fresh[0].tolist())

    def loads(routings):
        return torch.stack([torch.bincount(ids.flatten(), minlength=128).sort().values for ids in routings]).float()

    torch.testing.assert_close(loads(fresh).mean(0), loads(searched).mean(0), rtol=0.12, atol=0)
    assert all(torch.bincount(ids.flatten()).view(ep_size, -1).sum(1).argmax() == 0 for ids in fresh)
