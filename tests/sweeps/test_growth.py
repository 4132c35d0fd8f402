"""A larger sweep does work in proportion. The work is counted, not timed."""

import dataclasses
import json

import pytest

from moe_autotune.core.environment import Environment
from moe_autotune.measure import routing
from moe_autotune.report.sweep_results import SweepResults, SweepRow
from moe_autotune.sweeps import results_folder
from tests.support import CPU, TINY, run_cli


class CountedTrace(tuple):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


def test_a_trace_is_hashed_once_however_many_rows_name_it(tmp_path, monkeypatch):
    hashed = []
    monkeypatch.setattr(routing, "digest", lambda trace: hashed.append(trace) or "digest")
    (tmp_path / "trace.csv").write_text("0,1\n2,3\n")
    sweep = {"models": ["mixtral-8x7b"], "gpu": "H200", "routings": ["trace.csv"], "tokens": list(range(1, 40))}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    rows = json.loads(run_cli("sweep", tmp_path / "sweep.yaml", "--dry-run", "--json").stdout)["rows"]
    assert len(rows) > 40 and len(hashed) == 1


def test_nor_is_it_gone_through_for_each_series_or_size():
    ids = tuple(range(TINY.top_k))
    recorded = routing.Routing(trace=CountedTrace([ids] * 100))
    for tokens in (1, 8, 250):
        recorded.check(TINY)
        assert routing.route(TINY, recorded, tokens, seed=0).shape == (tokens, TINY.top_k)
    assert recorded.trace.passes == 1


def planned(count):
    labels = {"layout": "one", "precision": "bf16", "backend": "cpu", "routing": "balanced"}
    rows = (SweepRow(model=f"model {number}", **labels, tokens=1, status="planned") for number in range(count))
    return SweepResults("sweep", Environment(CPU, {}), tuple(rows))


def finishing(results):
    return ((dataclasses.replace(row, status="failed", reason="on purpose"),) for row in results.rows)


def saved_statuses(folder):
    return [row["status"] for row in json.loads((folder / "results.json").read_text())["rows"]]


def test_ten_times_the_series_write_ten_times_the_rows(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(SweepResults, "save", lambda results, folder: written.extend(results.rows))
    monkeypatch.setattr(results_folder, "sweep_page", lambda results: written.extend(results.rows) or "")
    totals = []
    for count in (10, 100):
        written.clear()
        results_folder.record_sweep(planned(count), finishing(planned(count)), tmp_path)
        totals.append(len(written))
    assert totals[1] <= 10 * totals[0]


def test_the_tables_keep_up_and_an_interrupted_sweep_saves_all_that_it_has(tmp_path):
    def interrupted():
        yield from list(finishing(planned(100)))[:25]
        assert saved_statuses(tmp_path).count("failed") == 20, "what a kill would leave"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        results_folder.record_sweep(planned(100), interrupted(), tmp_path)
    assert saved_statuses(tmp_path) == ["failed"] * 25 + ["planned"] * 75
    assert "25 failed" in (tmp_path / "report.html").read_text()
