import random

from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import Tactic
from moe_autotune.core.faster import paired_gain
from moe_autotune.measure.trial import Trial
from moe_autotune.tuning.finals import finalists, interleave, podium

DEFAULT, A, B, C = (Tactic("x", {"id": number}) for number in range(4))


def share_of_wins(gain, noise, rounds=32):
    generator = random.Random(0)

    def samples(mean):
        return [mean * generator.lognormvariate(0, noise) for _ in range(rounds)]

    return sum(paired_gain(samples(100), samples(100 / gain)).is_faster() for _ in range(500)) / 500


def test_an_equal_challenger_rarely_wins_and_a_better_one_nearly_always():
    assert share_of_wins(1.0, noise=0.02) < 0.01
    assert share_of_wins(1.0, noise=0.3) < 0.04
    assert share_of_wins(1.05, noise=0.02) > 0.99


def test_one_stall_decides_nothing():
    assert paired_gain([100] * 8, [50] * 7 + [5000]).is_faster()
    assert not paired_gain([100] * 7 + [5000], [100] * 8).is_faster()
    assert Trial(samples_us=(100,) * 7 + (5000,)).spread_us == 0


@given(st.permutations([100.0, 100.3, 100.6]), st.permutations([A, B, C]))
def test_ties_break_the_same_way_whatever_the_timings_and_order(latencies, order):
    trials = {tactic: Trial(samples_us=(latency,) * 8) for tactic, latency in zip(order, latencies, strict=True)}
    assert list(podium(trials, Trial(samples_us=(200.0,) * 8))) == [A, B, C]


def test_a_drifting_clock_does_not_favour_whoever_runs_first():
    calls = []

    def sample_us(tactic, turn):
        calls.append((tactic, turn))
        return 100 * 0.995 ** len(calls)

    default, challenger = interleave([DEFAULT, A], sample_us)
    assert podium({A: challenger}, default) == {}
    assert [turn for _, turn in calls] == sorted(list(range(32)) * 2)
    assert {(tactic, turn % 4) for tactic, turn in calls[::2]} == {(t, r) for t in (DEFAULT, A) for r in range(4)}


def test_slow_buckets_get_few_rounds():
    default, _ = interleave([DEFAULT, A], lambda tactic, turn: 500_000.0 if tactic == A else 900_000.0)
    assert len(default.samples_us) == 4


def test_finalists_are_the_close_challengers_and_always_the_leading_one():
    assert finalists({DEFAULT: 100, A: 52, B: 50, C: 70}, DEFAULT) == [B, A]
    assert finalists({DEFAULT: 100, A: 150, B: 140}, DEFAULT) == [B]
    assert finalists({DEFAULT: 100}, DEFAULT) == []
