import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import Activation, InputError, Problem
from moe_autotune.core.records import digest, from_record, to_record

SHAPE = {"num_experts": 16, "top_k": 4, "hidden_size": 64, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"top_k": 17}, "top_k is 17"),
        ({"hidden_size": 0}, "hidden_size is 0"),
        ({"num_experts": True}, "num_experts is True"),
        ({"intermediate_size": 1.5}, "intermediate_size"),
        ({"ep_size": 3, "num_local_experts": 4}, "no rank holds that many"),
        ({"precision": "bf61"}, "Did you mean bf16"),
        ({"activation": None}, "must be an Activation"),
        ({"per_channel": True}, "need precision fp8"),
    ],
)
def test_an_impossible_problem_names_its_field(change, words):
    with pytest.raises(InputError, match=words):
        Problem(**SHAPE | change)


@given(st.integers(8, 300), st.integers(1, 8))
def test_ranks_hold_every_expert_once(experts, ep_size):
    held = []
    for count in {experts // ep_size, -(-experts // ep_size)}:
        problem = Problem(**SHAPE | {"num_experts": experts}, ep_size=ep_size, num_local_experts=count)
        held += [problem.first_expert(rank) + local for rank in problem.ep_ranks for local in range(count)]
    assert sorted(held) == list(range(experts))


def test_equal_problems_share_a_key_and_survive_json():
    first, second = (Problem(**SHAPE, activation=Activation(limit=limit)) for limit in (7, 7.0))
    assert digest(first) == digest(second) != digest(Problem(**SHAPE))
    assert digest(Problem(**SHAPE, activation="relu2", has_bias=1)) == digest(
        Problem(**SHAPE, activation=Activation("relu2", gated=False), has_bias=True)
    )
    assert from_record(Problem, json.loads(json.dumps(to_record(first)))) == first
