import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from moe_autotune.core.errors import UnavailableError
from moe_autotune.measure.trial import Failure, WorkerError, WrongResultError
from moe_autotune.workers import worker as worker_module
from moe_autotune.workers.worker import ProcessWorker, WorkerClosedError, worker_environment
from moe_autotune.workers.worker_main import classify
from tests.support import is_running, wait_until
from tests.workers.troublemaker import Troublemaker


@pytest.fixture
def worker():
    with contextlib.closing(ProcessWorker(Troublemaker)) as made:
        yield made


@pytest.mark.parametrize(
    ("call", "failure", "words"),
    [
        (["segfault"], Failure.CRASH, "Segmentation fault"),
        (["abort"], Failure.CRASH, "terminate called"),
        (["exit"], Failure.CRASH, "exit status 3"),
        (["hang"], Failure.HANG, "no answer"),
        (["get_killed"], Failure.OUT_OF_MEMORY, "killed"),
        (["throw", MemoryError()], Failure.OUT_OF_MEMORY, "MemoryError"),
        (["throw", RuntimeError("CUDA error: an illegal memory access")], Failure.ERROR, "illegal memory access"),
        (["throw", WrongResultError("NaN")], Failure.WRONG_RESULT, "NaN"),
        (["throw", OSError(28, "No space left on device")], Failure.UNAVAILABLE, "No space left"),
        (["compile_badly"], Failure.ERROR, "Python.h: No such file"),
        (["throw", UnavailableError("no nvcc")], Failure.UNAVAILABLE, "no nvcc"),
    ],
)
def test_each_fault_is_named_and_the_process_is_replaced(worker, call, failure, words):
    first = worker.call("pid")
    with pytest.raises(WorkerError, match=words) as caught:
        worker.call(*call, limit_s=0.5 if failure is Failure.HANG else 60)
    assert caught.value.failure is failure
    assert not is_running(first)
    assert worker.call("pid") != first


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGSTOP])
def test_a_signal_from_outside_costs_only_another_try(worker, tmp_path, number):
    assert worker.call("meet", number, tmp_path / "marks", limit_s=1 if number == signal.SIGSTOP else 60) == 2


def test_so_does_one_that_ends_only_the_compiler(worker, tmp_path):
    assert worker.call("meet_in_compiler", tmp_path / "marks") == "compiled"


def test_a_call_that_was_paused_is_made_again_in_the_same_process(worker, tmp_path):
    pid, marks = worker.call("pid"), tmp_path / "marks"

    def resume():
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        os.kill(pid, signal.SIGCONT)

    threading.Thread(target=resume).start()
    assert worker.call("meet", signal.SIGSTOP, marks, limit_s=60) == 2
    assert (worker.call("meet", signal.SIGSTOP, marks), worker.call("pid")) == (3, pid)


def test_endless_signals_are_no_tactics_fault_either(worker, tmp_path):
    with pytest.raises(WorkerError, match=r"something outside .*Terminated") as caught:
        worker.call("meet", signal.SIGTERM, tmp_path / "marks", 99)
    assert caught.value.failure is Failure.UNAVAILABLE


def test_torchs_own_errors_count_as_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (caught.value, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 24.43 GiB")):
        assert classify(error)[0] is Failure.OUT_OF_MEMORY


def test_a_slow_build_does_not_count_against_the_limit():
    with contextlib.closing(ProcessWorker(functools.partial(Troublemaker, build_s=3))) as worker:
        assert worker.call("pid", limit_s=2)


def test_a_hung_worker_and_its_children_die_with_a_killed_parent():
    script = (
        "from moe_autotune.workers.worker import ProcessWorker; from tests.workers.troublemaker import Troublemaker\n"
        "w = ProcessWorker(Troublemaker); print(w.call('pid'), w.call('start_compiler'), flush=True); w.call('hang')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        assert len(pids) == 2 and all(map(is_running, pids))
        parent.kill()
    assert wait_until(lambda: not any(map(is_running, pids)))


def test_closing_interrupts_a_call_without_blaming_it(worker):
    pid = worker.call("pid")
    threading.Timer(0.2, worker.close).start()
    with pytest.raises(WorkerClosedError):
        worker.call("hang")
    assert wait_until(lambda: not is_running(pid))


def test_workers_are_recycled_and_their_output_stays_out_of_ours(worker, monkeypatch, capfd):
    monkeypatch.setattr(worker_module, "_CALLS_PER_PROCESS", 3)
    assert len({worker.call("pid") for _ in range(4)}) == 2
    assert capfd.readouterr().out == ""


def test_expandable_segments_are_on_unless_the_user_configured_the_allocator(worker, monkeypatch):
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
        assert "expandable" not in str(worker_environment({name: "max_split_size_mb:64"}))
    assert worker.call("variable", "PYTORCH_CUDA_ALLOC_CONF") == "expandable_segments:True"
