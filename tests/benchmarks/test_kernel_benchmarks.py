import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run(script, *args):
    command = [sys.executable, BENCHMARKS / script, *args]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_our_block_fp8_kernels_need_less_than_vllms_at_the_same_tile():
    screen = run("kernel_static.py", "--models", "deepseek-v3-ep8", "--tokens", "4K")
    assert screen.startswith("Static figures, not timings.")
    vllm, ours, _ = (line.replace(",", "").split(" | ") for line in screen.splitlines() if line.startswith("| 4096"))
    assert (vllm[1], ours[5]) == ("vLLM", vllm[5])
    for column in (2, 3, 4, 7):  # launches, bytes moved, workspace, both main loops
        pairs = zip(*(row[column].rstrip(" |").split(" / ") for row in (ours, vllm)), strict=True)
        assert all(0 < float(our_figure) < float(their_figure) for our_figure, their_figure in pairs)


def test_the_timed_benchmark_tunes_times_and_names_what_it_left_out(tmp_path):
    options = ["--device", "cpu", "--models", "toy", "--tokens", "4", "--effort", "quick", "-o"]
    screen = run("kernel_timed.py", *options, tmp_path)
    latencies = json.loads((tmp_path / "latencies.json").read_text())["latency_us"]["toy"]
    assert list(latencies) == ["cpu", "grouped_mm", "roofline"]
    assert (
        f"Speed over grouped_mm: geometric mean {latencies['grouped_mm']['4'] / latencies['cpu']['4']:.2f}x" in screen
    )
    assert "vllm_triton is left out: runs on cuda devices only" in screen


def test_our_speed_is_stated_against_the_engines_fastest_kernel_at_each_size(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    latencies = {
        "triton": {1: 8, 64: 98},
        "vllm_triton": {1: 13, 64: 400},
        "grouped_mm": {1: 1, 64: 1},  # no kernel of the engine's
        "vllm_layer_marlin": {1: 20, 64: 60},
        "router": {1: 2, 64: 2},
    }
    line = importlib.import_module("kernel_timed").summary([latencies], "triton")[-1]
    assert line == "Speed over the engine's fastest kernel: geometric mean 0.95x, worst 0.60x"


def test_each_option_shows_its_change_and_does_not_spill():
    rows = [line.strip("| ").split(" | ") for line in run("kernel_static.py", "--options").splitlines()[4:]]
    assert len(rows) == 7
    for option, *_, without, with_it, registers in rows:
        assert "needs Triton" in with_it or (without != with_it and "spill" not in registers), option
