"""The command for a first GPU, on the stand-in, with a few steps of each part."""

import importlib.util
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.rehearsal, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
STEPS = ("tests", "replays: toy", "racecheck: share 6", "cold tune: toy", "latency: toy", "candidates: toy")
# NVIDIA's needs a real GPU. This one passes over its six options, and runs the program unwatched.
SANITIZER = '#!/bin/sh\nshift 6\nexec "$@"\n'


def run(*args, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run([sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_runs_each_part_resumes_and_leaves_one_archive(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    vllm = Path(importlib.util.find_spec("vllm").origin).parent
    command = ["-m", "benchmarks.first_gpu", "--models=toy", "--tokens=1", "--effort=quick", "--vllm", vllm]
    command += ["-o", tmp_path / "first", *(f"--only={step}" for step in STEPS)]
    screen = run(*command, PATH=f"{tmp_path}:{os.environ['PATH']}", PYTEST_ADDOPTS="-k changes_one_bit -n0")
    assert {line[8:].partition(" (")[0] for line in screen.splitlines() if line.startswith("passed")} == set(STEPS)
    assert "| Ours, tuned, µs | Ours, default, µs |" in screen
    assert "vLLM's GEMMs at 1 tokens: relative error" in screen  # no kernel runs here, and its check must notice

    assert "passed" not in run(*command)
    with tarfile.open(tmp_path / "first.tar.gz") as archive:
        assert "made-up timings" in archive.extractfile("first/summary.md").readline().decode()
        assert not any("builds" in name for name in archive.getnames())
        (tmp_path / "table.csv").write_bytes(archive.extractfile("first/candidates/toy-1.csv").read())
    assert "1 tables" in run("benchmarks/search_replay.py", tmp_path / "table.csv", "--strategy=moe-autotune")
