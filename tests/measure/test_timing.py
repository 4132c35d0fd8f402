import statistics
from unittest import mock

import pytest
import torch

from moe_autotune.measure import timing
from moe_autotune.measure.timing import make_stopwatch, sample_us
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_a_captured_call_runs_once_for_each_timing(device):
    count, stopwatch = torch.zeros((), device=device), make_stopwatch(torch.device(device))
    replays = [stopwatch.capture(lambda: count.add_(torch.ones_like(count))) for _ in range(2)]
    count.zero_()
    assert all(stopwatch.time_us(replay) > 0 for replay in replays * 3)
    assert count.item() == 6


def test_both_clocks_are_read_in_microseconds(monkeypatch):
    """CUDA's events give milliseconds, and the CPU's clock nanoseconds."""
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter_ns=mock.Mock(side_effect=[0, 1_500_000])))
    monkeypatch.setattr(timing, "torch", mock.MagicMock(**{"cuda.Event.return_value.elapsed_time.return_value": 1.5}))
    for device in ("cpu", "cuda"):
        assert make_stopwatch(torch.device(device)).time_us(lambda: None) == 1500


@pytest.mark.gpu
def test_events_time_the_device_and_not_the_launch():
    def median_us(cycles):
        return statistics.median(sample_us(lambda: torch.cuda._sleep(cycles), torch.device("cuda"), 5))

    assert median_us(20_000_000) > 5 * median_us(1_000_000)
