"""The one rule for "faster"."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.core.faster import Gain, mean_gain, paired_gain

TIMES = st.lists(st.tuples(st.floats(1, 1e6), st.floats(1, 1e6)), min_size=1, max_size=32)


def test_a_routing_on_which_it_is_far_slower_outweighs_three_small_wins():
    gain = paired_gain([100] * 32, [97, 97, 97, 150] * 8)
    assert (gain.is_faster(), gain.is_vetoed) == (False, True)


def test_differences_between_routings_are_no_noise():
    baseline_us = [100, 200, 400, 800] * 8
    assert paired_gain(baseline_us, [0.97 * each for each in baseline_us]).is_faster()


@given(TIMES)
def test_neither_side_is_faster_than_itself_and_never_both(pairs):
    first, second = zip(*pairs, strict=True)
    assert not paired_gain(first, first).is_faster()
    assert not (paired_gain(first, second).is_faster() and paired_gain(second, first).is_faster())


@pytest.mark.parametrize("rounds", [2, 3, 4, 8, 16, 32])
def test_the_interval_holds_the_true_ratio_about_nineteen_times_in_twenty(rounds):
    generator = random.Random(0)

    def measured():
        routings = [generator.uniform(90, 110) for _ in range(rounds)]
        return paired_gain(
            *([us * factor * generator.lognormvariate(0, 0.03) for us in routings] for factor in (1.2, 1))
        )

    gains = [measured() for _ in range(400)]
    assert 0.9 < sum(gain.least < 1.2 < gain.most for gain in gains) / 400 < 0.99


def test_a_mean_over_sizes_is_geometric_and_surer_than_each():
    mean = mean_gain([Gain(200, 100, doubt=0.1), Gain(1000, 2000, doubt=0.1)] * 2)
    assert (mean.ratio, mean.doubt) == pytest.approx((1, 0.05))
