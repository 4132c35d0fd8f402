"""A second sweep into one folder loses nothing of the first."""

import dataclasses

import pytest

from moe_autotune.core.environment import Environment
from moe_autotune.report.sweep_results import read_latencies
from moe_autotune.sweeps.results_folder import record_sweep
from tests.support import CPU
from tests.sweeps.test_growth import finishing, planned

FIGURES = {"latency_us": 5.0, "spread_us": 0.1, "default_latency_us": 6.0, "gain": 1.2, "roofline_us": 1.0}
DETAILS = {"bucket": 1, "pieces": 1, "tflop_per_s": 1.0, "gb_per_s": 1.0, "over_roofline": 5.0, "estimated_bytes": 1}


def timing(results, **changes):
    return [(dataclasses.replace(row, status="ok", **FIGURES | DETAILS | changes),) for row in results.rows]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def first(tmp_path):
    record_sweep(planned(20), timing(planned(20)), tmp_path)
    return files(tmp_path)


def test_a_sweep_in_which_no_case_runs_leaves_them_alone(tmp_path, first):
    record_sweep(planned(20), finishing(planned(20)), tmp_path)
    assert files(tmp_path) == first


def test_so_does_one_that_is_stopped_or_killed(tmp_path, first):
    def stopped():
        yield from timing(planned(20), latency_us=4.0)[:10]
        assert files(tmp_path) == first, "what a kill would leave"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record_sweep(planned(20), stopped(), tmp_path)
    assert files(tmp_path) == first


@pytest.mark.parametrize(
    "second", [planned(5), dataclasses.replace(planned(20), environment=Environment(CPU, {"torch": "later"}))]
)
def test_one_with_fewer_cases_or_other_libraries_sets_them_aside(tmp_path, first, second):
    record_sweep(second, timing(second, latency_us=4.0), tmp_path)
    assert files(tmp_path / "earlier-1") == first
    assert [row.latency_us for row in read_latencies(tmp_path)] == [4.0] * len(second.rows)


def test_one_that_times_every_case_again_replaces_them(tmp_path, first):
    record_sweep(planned(21), timing(planned(21)), tmp_path)
    assert len(read_latencies(tmp_path)) == 21 and not (tmp_path / "earlier-1").exists()
