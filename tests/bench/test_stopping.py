"""However a benchmark ends, no process is left, and finished rounds are kept. The fixture checks the first too."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from moe_autotune.bench import run, server
from moe_autotune.bench.process import running
from tests.bench.conftest import ONE_LOAD, SERVE
from tests.support import wait_until

BOUNDED = ("MOE_AUTOTUNE_WORKSPACE=auto", *SERVE)
ON_A_FAKE_GPU = """
import signal
from pathlib import Path
from moe_autotune.bench import process, run
from moe_autotune.cli.main import main
from moe_autotune.readers.gpus import read_gpu
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
gpu = read_gpu("H100", Path())
run.query_gpu, process.GRACE_S = lambda entry: (gpu, gpu.memory_bytes), 0.2
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_ends_a_server_that_ignores_it_with_its_stray_worker_and_its_client(engine, number):
    engine.behave(baseline={"stubborn": True, "client_sleeps": 600})
    command = [sys.executable, "-c", ON_A_FAKE_GPU, "bench", engine.tuned, *ONE_LOAD, *BOUNDED]
    variables = {**os.environ, "TMPDIR": str(engine.scratch)}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True) as bench:
        assert wait_until(lambda: bench.poll() is not None or len(engine.events()) == 3)
        assert len(engine.leftovers) == 4
        os.killpg(bench.pid, number)
        errors = bench.communicate()[1]
    if number == signal.SIGKILL:
        assert wait_until(lambda: not engine.leftovers)
    else:
        assert (bench.returncode, engine.leftovers) == (130, []) and "the same command resumes" in errors


def test_a_guardian_that_is_killed_leaves_no_server(engine, tmp_path):
    line = f"VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR={tmp_path} vllm serve m --host 127.0.0.1 --port 0"
    with running(line, tmp_path) as process:
        assert wait_until(lambda: engine.leftovers)
        process._guard.kill()


def test_a_start_that_hangs_is_stopped_and_explained(engine, monkeypatch):
    engine.behave(baseline={"hangs": True, "stubborn": True})
    clock = SimpleNamespace(monotonic=lambda: 7200 * (len(engine.events()) == 2), sleep=lambda seconds: None)
    monkeypatch.setattr(server, "time", clock)
    done = engine.bench(*ONE_LOAD, *BOUNDED)
    assert done.exit_code == 1 and "did not start within 1h00m" in done.stderr


def test_when_time_runs_out_whole_rounds_are_kept_and_the_same_command_resumes(engine, monkeypatch):
    """Each server takes a minute, and the fourth one hangs."""

    def now_s():
        if len(engine.events("client")) == 5:
            engine.behave(baseline={"hangs": True})
        return 60 * len(engine.started)

    with monkeypatch.context() as patch:
        for module in (run, server):
            patch.setattr(module, "time", SimpleNamespace(monotonic=now_s, sleep=lambda seconds: None))
        done = engine.bench(*ONE_LOAD, "--time-budget=200s", *BOUNDED)
    assert "Means of 1 of 2 rounds" in done.stdout and "time budget is spent" in done.stderr and not engine.leftovers
    engine.behave()
    record = json.loads(engine.bench(*ONE_LOAD, "--json", *BOUNDED).stdout)
    assert engine.started[4:] == ["bounded", "baseline"] and len(record["rounds"]) == 2
