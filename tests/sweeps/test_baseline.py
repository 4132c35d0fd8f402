import dataclasses
import random

import pytest

from moe_autotune.core.environment import Environment
from moe_autotune.measure.trial import Trial
from moe_autotune.report.sweep_results import SweepResults, SweepRow, read_latencies
from moe_autotune.sweeps.baseline import compare
from tests.support import CPU

LABELS = {"model": "-a, 'b'", "layout": "one", "precision": "bf16", "backend": "cpu", "routing": "balanced"}
OLD = SweepRow(**LABELS, tokens=8, status="ok", latency_us=100.0, spread_us=1.0)


def verdict(old, new):
    comparison = compare([dataclasses.replace(OLD, **new)], [dataclasses.replace(OLD, **old)])
    names = [name for name in ("regressions", "improvements", "too_noisy") if getattr(comparison, name)]
    return " ".join(names) or "pass"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"latency_us": 104.0}, "pass"),
        ({"latency_us": 107.0}, "regressions"),
        ({"latency_us": 107.0, "spread_us": 5.0, "samples": 32}, "regressions"),
        ({"latency_us": 107.0, "spread_us": 5.0, "samples": 4}, "pass"),
        ({"latency_us": 100.0, "spread_us": 46.0, "samples": 4}, "too_noisy"),
        ({"latency_us": 1000.0, "spread_us": 1e9}, "too_noisy"),
        ({"latency_us": 90.0}, "improvements"),
        ({"latency_us": None, "status": "failed"}, "regressions"),
        ({"latency_us": 900.0, "tokens": 9}, "pass"),
    ],
)
def test_a_change_is_judged_by_the_uncertainty_of_the_medians(change, expected):
    assert verdict({}, change) == expected


@pytest.mark.parametrize("samples", [None, 4, 32])
def test_a_tenfold_slowdown_is_a_regression_at_a_spread_of_46_percent(samples):
    old = {"latency_us": 100.0, "spread_us": 46.0, "samples": samples}
    assert verdict(old, {"latency_us": 1000.0, "spread_us": 460.0, "samples": samples}) == "regressions"


@pytest.mark.parametrize("samples", [4, 8, 32])
@pytest.mark.parametrize("noise", [0.02, 0.15, 0.5])
def test_few_false_alarms_and_no_pass_for_a_doubled_latency(samples, noise):
    generator = random.Random(0)

    def measured(latency_us):
        trial = Trial(samples_us=tuple(latency_us * generator.lognormvariate(0, noise) for _ in range(samples)))
        return {"latency_us": trial.latency_us, "spread_us": trial.spread_us, "samples": samples}

    unchanged = [verdict(measured(100), measured(100)) for _ in range(200)]
    doubled = [verdict(measured(100), measured(200)) for _ in range(200)]
    assert unchanged.count("regressions") <= 12
    assert doubled.count("pass") == 0


def test_a_baseline_is_a_folder_or_either_file_even_after_a_spreadsheet(tmp_path):
    SweepResults("s", Environment(CPU, {}), (OLD, SweepRow(**LABELS, tokens=9, status="skipped"))).save(tmp_path)
    table = (tmp_path / "results.csv").read_text().replace(",", ";").replace("a; ", "a, ").replace(".0", ",0")
    (tmp_path / "excel.csv").write_bytes(f"sep=;\n{table}".replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("", "results.json", "results.csv", "excel.csv"):
        assert read_latencies(tmp_path / name) == [OLD]
