"""The verdict, on a recorded turn to which seeded noise and drift are added.

`python -m tests.bench.test_verdict` prints how often each verdict comes.
"""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from moe_autotune.bench.record import BASELINE, Reading
from moe_autotune.bench.rounds import order, run_rounds
from moe_autotune.bench.store import load_result
from moe_autotune.bench.verdict import Verdict, judge

RECORDED = load_result(Path(__file__).parents[1] / "formats" / "version_1" / "invented.bench.json")
(FIRST_TURN, *_) = RECORDED.turns(BASELINE)
FASTER, SAME, SLOWER = Verdict.FASTER, Verdict.SAME, Verdict.SLOWER


def replayed(generator, speeds, noise=0.0, drift=0.0, rounds=4, first_token=1.0):
    """The verdict for a side whose speed under each load is that multiple of the baseline's.

    Each start has its own luck, each load half as much again, and the first token three times as much. With each start,
    the machine gets faster by `drift`.
    """
    starts = iter(range(2 * rounds))

    def take_turn(side, _):
        luck = generator.lognormvariate(0, noise) * (1 + drift) ** next(starts)
        readings = []
        for reading, speed in zip(FIRST_TURN.readings, speeds, strict=True):
            factor = luck * generator.lognormvariate(0, noise / 2) * (speed if side else 1)
            wait = generator.lognormvariate(0, 3 * noise) * (first_token if side else 1)
            readings.append(
                Reading(
                    output_tokens_per_s=reading.output_tokens_per_s * factor,
                    first_token_ms=reading.first_token_ms / factor * wait,
                    per_token_ms=reading.per_token_ms / factor,
                )
            )
        return replace(FIRST_TURN, side=side, readings=tuple(readings)), ()

    *_, result = run_rounds(replace(RECORDED, rounds=(), rounds_wanted=rounds), take_turn, lambda text: None)
    return judge(result, 1).verdict


def shares(speed, runs=150, **conditions):
    generator = random.Random(0)
    counts = Counter(replayed(generator, [speed] * 3, **conditions) for _ in range(runs))
    return {verdict: counts[verdict] / runs for verdict in (FASTER, SAME, SLOWER)}


@pytest.mark.parametrize("conditions", [{"noise": 0.02}, {"noise": 0.02, "rounds": 2}, {"noise": 0.01, "rounds": 8}])
def test_noise_alone_seldom_gives_a_verdict(conditions):
    found = shares(1, **conditions)
    assert found[FASTER] <= 0.06 and found[SLOWER] <= 0.12


@pytest.mark.parametrize("drift", [0.03, -0.03])
@pytest.mark.parametrize("rounds", [2, 3, 4])
def test_drift_alone_gives_none(drift, rounds):
    assert shares(1, runs=20, noise=0.002, drift=drift, rounds=rounds)[SAME] == 1


def test_a_real_difference_shows_through_both():
    assert shares(1.05, noise=0.005, drift=0.005)[FASTER] > 0.95
    assert shares(0.95, noise=0.005, drift=0.005)[SLOWER] > 0.95


@pytest.mark.parametrize(
    ("speeds", "first_token", "verdict"),
    [
        ([1.2, 1.2, 0.97], 1, SLOWER),  # a loss in prefill
        ([1.05, 1.05, 0.99], 1, FASTER),
        ([1.05, 1.05, 1.05], 1.2, SLOWER),
        ([1.005, 1.005, 1.005], 1, SAME),
        ([0.985, 0.985, 0.985], 1, SLOWER),
    ],
)
def test_a_gain_does_not_excuse_a_loss(speeds, first_token, verdict):
    assert replayed(random.Random(0), speeds, first_token=first_token) is verdict


def test_a_large_loss_in_a_noisy_load_still_keeps_it_from_being_faster():
    def with_losses(turns, losses):
        def changed(turn):
            speeds = [2 / losses, 2, losses] if turn.side else [1, 1, 1]
            readings = zip(FIRST_TURN.readings, speeds, strict=True)
            scaled = [replace(each, output_tokens_per_s=each.output_tokens_per_s * speed) for each, speed in readings]
            return replace(turn, readings=tuple(scaled))

        return tuple(map(changed, turns))

    rounds = tuple(map(with_losses, RECORDED.rounds, [0.6, 1.1, 0.7, 1.1]))
    judgement = judge(replace(RECORDED, rounds=rounds), 1)
    assert (judgement.verdict, judgement.loss.load, judgement.gain.is_faster()) == (SAME, RECORDED.loads[2], True)


def test_one_round_gives_no_verdict_but_the_same():
    assert {replayed(random.Random(0), [speed] * 3, rounds=1) for speed in (0.5, 2)} == {SAME}


def test_over_two_rounds_every_side_starts_equally_late():
    turns = [*order([0, 1, 2, 3], 0), *order([0, 1, 2, 3], 1)]
    assert {sum(place for place, each in enumerate(turns) if each == side) for side in range(4)} == {7}


if __name__ == "__main__":
    print("true speed, noise, drift, rounds: faster, the same, slower")
    for speed in (0.97, 1, 1.03):
        for noise, drift, rounds in ((0.005, 0, 4), (0.005, 0.01, 4), (0.02, 0, 4), (0.02, 0, 12)):
            found = shares(speed, runs=500, noise=noise, drift=drift, rounds=rounds).values()
            print(f"{speed:.2f} {noise:.1%} {drift:.1%} {rounds:2}:", *(f"{share:6.1%}" for share in found))
