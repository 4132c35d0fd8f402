import itertools
import math
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_autotune import Tactic
from moe_autotune.backends.space import Candidates
from moe_autotune.tuning.search import Experience, Search


def recording(latency_us):
    timed = []

    def measure(tactics):
        for tactic in tactics:
            timed.append(tactic)
            yield latency_us(**tactic.params)

    return measure, timed


def two_stages(first, second, opaque=True):
    stages = tuple({"a": n} for n in range(first)), tuple({"b": n} for n in range(second))
    return Candidates(Tactic("x", {"a": 0, "b": 0}), stages, opaque)


def bowl(a, b, c, d):
    return 100 + 3 * abs(a - 4) + 9 * abs(b - 1) + 5 * abs(c - d) + 2 * abs(d - 3)


def test_two_stages_cost_their_sum_and_not_their_product():
    measure, timed = recording(lambda a, b: 100 + abs(a - 17) + abs(b - 9))
    latencies = Search(two_stages(20, 30), measure, max_trials=math.inf).run()
    assert min(latencies, key=latencies.get).params == {"a": 17, "b": 9}
    assert len(timed) <= 50


@settings(max_examples=30)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40), st.booleans(), st.randoms())
def test_search_starts_with_the_default_repeats_nothing_and_keeps_its_limit(first, second, limit, opaque, generator):
    measure, timed = recording(lambda a, b: generator.choice([math.inf, 1, 2, 3]))
    candidates = two_stages(first, second, opaque)
    latencies = Search(candidates, measure, limit, allows=lambda tactic: tactic.params["b"] != 3).run()
    assert timed[0] == candidates.default
    assert len(set(timed)) == len(timed) <= limit
    assert all(tactic.params["b"] != 3 and latency < math.inf for tactic, latency in latencies.items())


def test_the_surrogate_finds_one_optimum_in_1296_within_64_trials():
    points = [dict(zip("abcd", values, strict=True)) for values in itertools.product(range(6), repeat=4)]
    found = 0
    for seed in range(5):
        stage = tuple(random.Random(seed).sample(points, len(points)))
        found += min(Search(Candidates(Tactic("x", stage[0]), (stage,)), recording(bowl)[0], 64).run().values()) == 100
    assert found >= 4  # random search finds it one time in twenty


def test_the_neighbours_winner_comes_next_after_the_default_and_what_failed_there_is_left_out():
    experience = Experience()
    Search(
        two_stages(6, 6), recording(lambda a, b: math.inf if a == 2 else 50 - a - b)[0], 64, experience=experience
    ).run()
    measure, timed = recording(lambda a, b: 1)
    Search(two_stages(6, 6), measure, 64, experience=experience).run()
    assert timed[1].params == {"a": 5, "b": 5}
    assert {tactic.params["a"] for tactic in timed} == {0, 1, 3, 4, 5}


@pytest.mark.parametrize("builds", [0, 6, 20])
def test_the_surrogate_takes_what_is_built_first_and_keeps_to_its_allowance(builds):
    stage = tuple(dict(zip("abcd", values, strict=True)) for values in itertools.product(range(6), repeat=4))
    built = {Tactic("x", params) for params in stage[:13] + stage[::7]}
    measure, timed = recording(bowl)
    Search(
        Candidates(Tactic("x", stage[0]), (stage,)),
        measure,
        64,
        spare_builds=builds,
        cost=lambda tactic: 0 if tactic in built else 2,
    ).run()
    new = [place for place, tactic in enumerate(timed) if tactic not in built]
    assert len(timed) == 64
    assert builds // 4 <= len(new) <= builds // 2
    assert all(place >= 64 - builds // 2 for place in new)


def test_pruned_candidates_cost_no_trial():
    measure, timed = recording(lambda a, b: None if a % 2 else 1)
    assert len(Search(two_stages(40, 0), measure, 10).run()) == 10
    assert len(timed) > 10


def test_the_replay_benchmark_runs_on_any_table(tmp_path):
    rows = [f"{a},{b},{c},{d},{bowl(a, b, c, d)}" for a, b, c, d in itertools.product(range(5), repeat=4)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,d,gpu_ms", *rows]))
    command = [sys.executable, "benchmarks/search_replay.py", tmp_path / "t.csv", "--seeds", "3"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    medians = {line.split()[0]: line.split()[2] for line in lines if " 0% " in line[:21]}
    assert set(medians) == {"moe-autotune", "local", "random", "tpe"}
    assert int(medians["moe-autotune"]) < int(medians["random"])
