"""Checks and times our Triton kernels on the first visible GPU, and leaves the results in one archive.

    python -m benchmarks.first_gpu --vllm path/to/vllm    # from the checkout's root

Each part stops within nine minutes. The same command resumes, and runs again only the steps that did not pass.
"""

import argparse
import contextlib
import json
import os
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.first_gpu import candidates, correctness, speed
from benchmarks.first_gpu.context import Context
from benchmarks.first_gpu.vllm_gemms import vllm_folder
from benchmarks.kernel_cases import MODELS, add_case_options
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.records import from_record
from moe_autotune.selftest.run import Report, run_steps
from moe_autotune.selftest.stages import Stage
from moe_autotune.selftest.step import StepResult
from moe_autotune.tuning.settings import EFFORTS
from moe_autotune.workers.cluster import compiling_slot, local_cluster

PARTS = {"correctness": correctness.stages, "speed": speed.stages, "candidates": candidates.stages}
_PART_LIMIT_S = 510


def earlier_steps(path: Path, environment: Environment) -> dict[str, StepResult]:
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_text())
        measured_with = from_record(Environment, record["environment"])
        steps = [from_record(StepResult, step) for step in record["steps"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot resume from {path}: {error}. Name another folder with -o.") from None
    if measured_with != environment:
        raise InputError(f"{path} is from another GPU, other libraries or other kernels. Name another folder with -o.")
    return {step.name: step for step in steps}


def run_part(stages: list[Stage], passed: set[str], only: list[str], device: str) -> Iterator[StepResult]:
    deadline_s = time.monotonic() + _PART_LIMIT_S
    for stage in stages:
        steps = [step for step in stage.steps if step.name not in passed]
        steps = [step for step in steps if not only or any(text in step.name for text in only)]
        processes = compiling_slot().compile_workers if stage.parallel else 1
        with contextlib.closing(run_steps(steps, deadline_s, processes, device)) as results:
            yield from results


def archive(context: Context) -> Path:
    path = context.folder.with_name(f"{context.folder.name}.tar.gz")
    with tarfile.open(path, "w:gz") as file:
        for entry in sorted(context.folder.iterdir()):
            if entry != context.builds:
                file.add(entry, f"{context.folder.name}/{entry.name}")
    return path


def run(options: argparse.Namespace) -> bool:
    # One GPU, also for the commands that we start: the goals are stated for one.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["PYTHONPATH"] = os.pathsep.join(path or str(Path.cwd()) for path in sys.path)
    cluster = local_cluster("cuda")
    context = Context(
        environment=cluster.environment,
        device=cluster.slots[0].device,
        folder=options.output.resolve(),
        models=tuple(options.models),
        sizes=tuple(sorted(set(options.tokens))),
        effort=options.effort,
        vllm=options.vllm and vllm_folder(options.vllm),
    )
    os.environ["TRITON_CACHE_DIR"] = str(context.builds)
    results_path = context.folder / "results.json"
    results = earlier_steps(results_path, context.environment)
    print(f"{context.environment.device.name}; results go to {context.folder} as they come.", flush=True)
    try:
        for part in options.part or PARTS:
            passed = {name for name, result in results.items() if result.status == "passed"}
            for result in run_part(PARTS[part](context), passed, options.only, context.device):
                results[result.name] = result
                Report(context.environment, steps=list(results.values())).save(results_path)
                print(f"{result.status:8}{result.name} ({result.duration_s:.0f} s): {result.detail}", flush=True)
    finally:
        if results:
            summary = speed.summary(context.environment, results.values())
            write_atomically(context.folder / "summary.md", summary)
            print(f"\n{summary}\nThe archive to send is {archive(context)}.")
    statuses = {result.status for result in results.values()}
    return "passed" in statuses and "failed" not in statuses


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.first_gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", action="append", choices=PARTS, help="run this part only; may be repeated")
    parser.add_argument(
        "--only", action="append", default=[], metavar="TEXT", help="run the steps whose name holds this"
    )
    parser.add_argument("--vllm", type=Path, metavar="FOLDER", help="vLLM's source, whose GEMMs are timed beside ours")
    parser.add_argument("--effort", choices=EFFORTS, help="for every search, to try the command out")
    parser.add_argument("-o", "--output", type=Path, default=Path("first-gpu"), metavar="FOLDER")
    add_case_options(parser, tokens=[1, 4, 16, 256, 4096, 16384])
    parser.set_defaults(models=[model for model in MODELS if model != "toy"])
    try:
        sys.exit(0 if run(parser.parse_args()) else 1)
    except MoeAutotuneError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command resumes.\n")


if __name__ == "__main__":
    main()
