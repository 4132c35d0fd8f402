"""Counts the Triton builds of one tune, and the CPU time that they take. It needs no GPU.

The real tuner and the real compile workers run, from an empty compiler cache, for an H100. Timings are made up by
the tests' script. They only steer the search, and none is printed.

    python benchmarks/build_count.py qwen3-30b-a3b --backend triton
"""

import argparse
import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.kernel_cases import MODELS
from moe_autotune.backends import make_space
from moe_autotune.workers.machine_limits import usable_cores
from tests.support import H100
from tests.tuning.counted_builds import counting_worker
from tests.tuning.scripted import Script, made_up_latency_us


def count(model: str, backend: str, effort: str, folder: Path) -> dict[str, Any]:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["SGLANG_CACHE_DIR"] = str(folder / "sglang")
    log = folder / "builds.jsonl"
    space = make_space(backend, MODELS[model], H100)
    make_compiler = functools.partial(counting_worker, log)
    script = Script(made_up_latency_us, make_compiler=make_compiler, compile_workers=min(usable_cores(), 12))
    script.tune(folder, cap=8192, spaces=[space], device=H100, effort=effort)
    script.build_what_ran(space)
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    return {
        "Trials": len(script.count("screen")),
        "Builds": sum(call["builds"] for call in calls),
        "CPU-seconds": round(sum(call["cpu_s"] for call in calls if call["builds"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--backend", default="triton", choices=["triton", "vllm_triton", "sglang_triton"])
    parser.add_argument("--effort", default="standard", choices=["quick", "standard", "thorough"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = count(options.model, options.backend, options.effort, Path(folder))
    print(f"{options.model}, {options.backend}, {options.effort}")
    for name, value in figures.items():
        print(f"{name:12}{value:6,}")


if __name__ == "__main__":
    main()
