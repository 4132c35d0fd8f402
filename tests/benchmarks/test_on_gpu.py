"""The benchmarks that need a CUDA device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

# Runs the script without its rivals, and then tells on which GPUs this process ever allocated.
TIMED = """
import sys, torch, kernel_timed
kernel_timed.RIVALS = ()
try:
    kernel_timed.main()
finally:
    print("used", [index for index in range(2) if torch.cuda.max_memory_allocated(index)])
"""


def run(*args, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run([sys.executable, *args], cwd=BENCHMARKS, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.rehearsal
def test_the_timed_benchmark_keeps_off_a_gpu_that_is_in_use(tmp_path):
    held = torch.empty(torch.cuda.mem_get_info(0)[0] * 3 // 4, dtype=torch.uint8, device="cuda:0")
    try:
        screen = run("-c", TIMED, "--models=toy", "--tokens=1", "--effort=quick", "--engine=none", "-o", tmp_path)
    finally:
        del held
        torch.cuda.empty_cache()
    assert "Leaving out cuda:0" in screen
    assert screen.splitlines()[-1] == "used [1]"
    assert json.loads((tmp_path / "latencies.json").read_text())["latency_us"]["toy"]["triton"]["1"] > 0


@pytest.mark.gpu
def test_the_eager_benchmark_times_each_contender():
    screen = run("eager_call.py", "--models", "toy", "--tokens", "1", "--loops", "2", REHEARSE_VALUES="0")
    figures = dict(part.rsplit(" ", 1) for part in screen.splitlines()[-1].removeprefix("toy at 1: ").split("; "))
    assert figures.keys() >= {"TunedMoE", "int64 ids, bf16 weights"}
    assert all(float(figure) > 0 for figure in figures.values())
