import dataclasses

import pytest

from moe_autotune.environment import Environment
from moe_autotune.report.sweep_results import Row, SweepResults, read_latencies
from moe_autotune.sweeps.baseline import compare
from tests.support import CPU

LABELS = {"model": "-a, 'b'", "layout": "one", "precision": "bf16", "backend": "cpu", "routing": "balanced"}
OLD = Row(**LABELS, tokens=8, status="ok", latency_us=100.0, spread_us=1.0)


@pytest.mark.parametrize(
    ("change", "regressions", "improvements"),
    [
        ({"latency_us": 104.0}, 0, 0),
        ({"latency_us": 107.0}, 1, 0),
        ({"latency_us": 107.0, "spread_us": 5.0}, 0, 0),
        ({"latency_us": 90.0}, 0, 1),
        ({"latency_us": None, "status": "failed"}, 1, 0),
        ({"latency_us": 900.0, "tokens": 9}, 0, 0),
    ],
)
def test_only_a_change_beyond_the_noise_counts(change, regressions, improvements):
    comparison = compare([dataclasses.replace(OLD, **change)], [OLD])
    assert (len(comparison.regressions), len(comparison.improvements)) == (regressions, improvements)


def test_a_baseline_is_a_folder_or_either_file_even_after_a_spreadsheet(tmp_path):
    SweepResults("s", Environment(CPU, {}), (OLD, Row(**LABELS, tokens=9, status="skipped"))).save(tmp_path)
    table = (tmp_path / "results.csv").read_text().replace(",", ";").replace("a; ", "a, ").replace(".0", ",0")
    (tmp_path / "excel.csv").write_bytes(f"sep=;\n{table}".replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("", "results.json", "results.csv", "excel.csv"):
        assert read_latencies(tmp_path / name) == [OLD]
