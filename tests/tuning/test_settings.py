import contextlib
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune import InputError, Tactic
from moe_autotune.tuning.progress import Progress
from moe_autotune.tuning.settings import DenyRule
from moe_autotune.tuning.settings_reader import read_settings

TACTIC = Tactic("vllm_triton", {"BLOCK_SIZE_M": 64, "tma": True, "gemm1": -1})


@pytest.mark.parametrize(
    ("rule", "matches"),
    [
        (str(TACTIC), True),
        ("block_size_m = 64, TMA=true", True),
        ("VLLM-triton:tma=1", True),
        ("gemm1=-1", True),
        ("triton:tma=true", False),
        ("BLOCK_SIZE_M=64,tma=false", False),
        ("other=64", False),
    ],
)
def test_deny_rules(rule, matches):
    assert DenyRule.parse(rule).matches(TACTIC) == matches


@given(st.text("ab1=:, -", max_size=12))
def test_any_rule_is_refused_or_reads_back_the_same(text):
    with contextlib.suppress(InputError):
        rule = DenyRule.parse(text)
        assert str(rule).count("=") == len(rule.values) > 0


def test_settings_read_as_people_type_them():
    settings = read_settings({"effort": "Quick", "time_budget": "1m 30s", "seed": "7", "deny": "a=1"}, Path())
    assert (settings.max_trials, settings.time_budget_s, settings.seed, len(settings.deny)) == (16, 90, 7, 1)


def test_the_estimate_of_time_left_ignores_start_up_and_work_from_the_journal(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    progress = Progress()
    progress.expect(10)
    progress.advance(5, measured=False)
    monkeypatch.setattr(time, "monotonic", lambda: 900.0)
    progress.advance(1, measured=True)
    assert progress.left_s is None
    monkeypatch.setattr(time, "monotonic", lambda: 920.0)
    progress.advance(1, measured=True)
    assert (progress.fraction, progress.left_s) == (0.7, 60)
    progress.deadline_s = 950
    assert progress.left_s == 30
