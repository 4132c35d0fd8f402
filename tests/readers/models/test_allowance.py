"""The limit on matching patterns, under a scripted clock."""

import itertools
import time
from pathlib import Path

import pytest

from moe_autotune.core.errors import InputError
from moe_autotune.readers.job import read_job
from moe_autotune.readers.models.quantization import matches


def set_clock(monkeypatch, steps_s):
    readings = itertools.accumulate(steps_s)
    monkeypatch.setattr(time, "thread_time", lambda: next(readings))


def weights_gap():
    return read_job({"server_args": "vllm serve qwen3-30b-a3b-fp8"}, Path()).model.body.weights_gap


def test_one_long_pause_leaves_a_model_sized(monkeypatch):
    for place in range(12):
        set_clock(monkeypatch, itertools.chain([0] * place, [30], itertools.repeat(0)))
        assert weights_gap() is None


def test_matching_that_stays_slow_is_given_up(monkeypatch):
    set_clock(monkeypatch, itertools.repeat(1))
    assert "take too long" in weights_gap()
    with pytest.raises(InputError, match="too slow to match"):
        matches(["re:.*gate$"], ["up"] * 10)
