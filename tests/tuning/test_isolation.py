"""The whole tuner, with real worker processes that really fail."""

import functools
import json
import signal
import subprocess
import sys

import psutil
import pytest

from moe_autotune import TacticCache
from moe_autotune.workers import cluster
from tests.support import CPU, TINY, TINY_FLAGS, is_running, run_cli, tune_on_cpu, wait_until
from tests.tuning.sabotage import sabotage
from tests.workers.in_process import InProcessWorker


def tuned(tmp_path, cap=2, **faults):
    limit_s = 2 if "hang" in faults.values() else 120
    path = tune_on_cpu(TINY, CPU, "cpu", tmp_path, cap, functools.partial(sabotage, **faults), trial_limit_s=limit_s)
    return TacticCache.load(path).backends["cpu"]


def reasons(result):
    return {rejection.params["gemm"]: rejection.reason for rejection in result.rejections}


def test_a_segfault_a_hang_and_a_nan_each_cost_one_tactic(tmp_path):
    result = tuned(tmp_path, native="segfault", grouped_mm="hang", upcast="nan")
    assert [winner.params["gemm"] for winner in result.winners] == ["loop", "loop"]
    assert reasons(result) == {
        "native": "crash: Segmentation fault",
        "grouped_mm": "hang: no answer in 2 s",
        "upcast": "wrong result: at 1 tokens, 1 of 1 rows hold NaN or infinity, or were never written",
    }


def test_a_sticky_error_is_not_blamed_on_the_tactics_after_it(tmp_path):
    assert list(reasons(tuned(tmp_path, native="sticky"))) == ["native"]


def test_a_plain_memory_error_lowers_the_cap(tmp_path):
    result = tuned(tmp_path, cap=4, loop="memory")
    assert (result.buckets, result.limited_by) == ((1, 2), "memory")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_the_same_command_resumes(tmp_path, monkeypatch, stop):
    def journaled():
        return sum(path.read_text().count("\n") for path in tmp_path.glob("*.jsonl"))

    args = ["tune", *TINY_FLAGS, "--device", "cpu", "--tune-max-num-tokens", "256", "-o", str(tmp_path)]
    with subprocess.Popen(
        [sys.executable, "-m", "moe_autotune", *args],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        assert wait_until(lambda: journaled() >= 3)
        workers = [child.pid for child in psutil.Process(process.pid).children()]
        process.send_signal(stop)
        errors = process.communicate()[1]
    assert workers and wait_until(lambda: not any(map(is_running, workers)))
    if stop != signal.SIGKILL:
        assert process.returncode == 130
        assert "the same command resumes" in errors and "Traceback" not in errors
    kept = journaled()
    monkeypatch.setattr(cluster, "Slot", functools.partial(cluster.Slot, make_worker=InProcessWorker))
    resumed = json.loads(run_cli(*args, "--json").stdout)
    assert resumed["trials_reused"] == kept
    assert resumed["trials_run"] > 0
    assert not TacticCache.load(resumed["cache"]).backends["cpu"].rejections
