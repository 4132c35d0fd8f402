"""The same work on a real Ray instance, which stays on loopback."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import TINY_FLAGS, is_running, run_cli, wait_until

pytest.importorskip("ray")

FAULTS = """
import sys
from moe_autotune.workers.ray_cluster import ray_cluster
from moe_autotune.measure.trial import WorkerError
from tests.workers.troublemaker import Troublemaker
with ray_cluster(sys.argv[1], "cpu") as cluster:
    worker = cluster.slots[0].make_worker(Troublemaker)
    pids = {worker.call("pid")}
    for fault, limit_s in (("segfault", 60), ("hang", 1)):
        try:
            worker.call(fault, limit_s=limit_s)
        except WorkerError as error:
            print(error.failure)
        pids.add(worker.call("pid"))
    print(len(pids))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def run_with_ray():
    # Short, because Ray's socket paths must fit in 107 characters.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **os.environ,
            "HOME": home,
            "PYTHONPATH": str(Path.cwd()),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds everything to loopback, on Linux too
        }
        port, log = free_port(), Path(home, "log")
        flags = f"--head --block --port={port} --node-ip-address=127.0.0.1 --include-dashboard=false --num-cpus=1"
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *flags.split(), "--disable-usage-stats"]
        command.append("--object-store-memory=80000000")
        with log.open("w") as file, subprocess.Popen(command, env=environment, stdout=file, stderr=file) as head:

            def run(*args):
                words = [sys.executable, *map(str, args), f"127.0.0.1:{port}"]
                done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)
                assert done.returncode == 0, done.stderr
                return done.stdout

            try:
                wait_until(lambda: head.poll() is not None or "Ray runtime started" in log.read_text())
                assert head.poll() is None, log.read_text()
                family = [psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)]
                sockets = [each for process in family if is_running(process.pid) for each in process.net_connections()]
                listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
                assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
                yield run
            finally:
                for process in [*psutil.Process(head.pid).children(recursive=True), head]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGKILL)


def test_tuning_on_ray_writes_a_cache_and_a_journal_here(run_with_ray, tmp_path):
    args = ["-m", "moe_autotune", "tune", *TINY_FLAGS, "--tune-max-num-tokens", 4, "-o", tmp_path, "--json"]
    result = json.loads(run_with_ray(*args, "--device", "cpu", "--ray-address"))
    assert [bucket["tokens"] for bucket in result["buckets"]] == [1, 2, 4]
    (journal,) = tmp_path.glob("*.jsonl")
    assert journal.read_text().count("\n") == result["trials_run"] > 12


def test_faults_on_ray_cost_a_worker_and_not_its_host(run_with_ray):
    assert run_with_ray("-c", FAULTS).split() == ["crash", "hang", "3"]


@pytest.mark.parametrize(("address", "words"), [("127.0.0.1:{}", "Cannot reach Ray"), ("nowhere", "HOST:PORT")])
def test_a_wrong_address_is_refused_at_once(tmp_path, address, words):
    result = run_cli("tune", *TINY_FLAGS, "-o", tmp_path, "--ray-address", address.format(free_port()))
    assert result.exit_code == 2
    assert words in result.stderr
