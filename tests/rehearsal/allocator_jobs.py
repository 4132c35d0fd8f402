"""Draws jobs, gives each what `plan` asked for, and prints a line of JSON for each that says whether it ran out.

REHEARSE_VALUES=0 tests/rehearsal/rehearse python -m tests.rehearsal.allocator_jobs --tuning 40 --serving 400
"""

import argparse
import itertools
import json
import os
import sys
from functools import partial
from pathlib import Path
from random import Random

from moe_autotune.core.environment import describe_device
from moe_autotune.core.units import GIB
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.plan import make_plan
from moe_autotune.readers.job import read_job
from tests.rehearsal.allocator_limit import import_engines, leave_out_kernels
from tests.rehearsal.allocator_serving import serving_runs_out
from tests.rehearsal.allocator_tuning import tuning_runs_out

CUTLASS = "flashinfer_cutlass"
EXPANDABLE = "expandable_segments:True"
ALLOCATORS = ("", EXPANDABLE, "max_split_size_mb:512", "max_split_size_mb:32", f"max_split_size_mb:128,{EXPANDABLE}")
SERVERS = {
    CUTLASS: f"--moe-backend {CUTLASS}",
    "plugin": f"MOE_AUTOTUNE_CACHE=DIR --moe-backend {CUTLASS}",
    "vllm_triton": "--moe-backend triton",
    "sglang_triton": "--engine sglang --moe-runner-backend triton",
}
TUNED = ("triton", "vllm_triton", CUTLASS, "sglang_triton")
CONTROL_SHARE = 0.3
MOST_PIECES = 32  # of one call: more would only repeat the same allocations, for minutes


def draw_plan(random, backend, flags, most_weight_bytes):
    """The line of a job that the backend runs on this GPU, and its plan."""
    layouts = ["", "-tp 2", "-tp 4 -ep", "-dp 2 -ep", "-dp 8 -ep"]
    if backend == "sglang_triton":
        layouts = ["--engine sglang", "--engine sglang --tp 2", "--engine sglang --tp 4 --ep 4"]
    while True:
        choices = {
            "num-experts": (8, 32, 64, 128),
            "top-k": (1, 2, 4, 8),
            "hidden-size": (1024, 2048, 2880, 4096, 7168),
            "intermediate-size": (256, 768, 2048, 4096),
            "precision": ("bf16", "fp16", "fp8", "fp8_block", "nvfp4", "mxfp4"),
            "activation": ("swiglu", "swiglu", "relu2"),
            "tune-max-num-tokens": (1, 64, 1024, 8192, 8192, 32768),
        }
        words = [f"--{name} {random.choice(values)}" for name, values in choices.items()]
        line = " ".join([*words, random.choice(layouts), "--backend", backend, flags])
        plan = plan_line(line)
        is_tunable = plan.tuning.tunable and not plan.tuning.engine_refusal(backend)
        if is_tunable and plan.problems[0].weight_bytes < most_weight_bytes:
            return line, plan


def plan_line(line):
    return make_plan(read_job({"server_args": line}, Path()), describe_device("cuda"))


def tuning_jobs(random, backends):
    # Workers have expandable segments, unless the user has set the variable.
    for backend in itertools.cycle(backends):
        # Making weights touches them, which takes host memory and time.
        line, plan = draw_plan(random, backend, "--max-num-batched-tokens 32768 --memory-budget 24GiB", GIB // 2)
        options, as_sweep = random.choice((EXPANDABLE, EXPANDABLE, "", ALLOCATORS[2])), random.random() < 0.3
        line = f"PYTORCH_CUDA_ALLOC_CONF={options} {line}" + " # as a sweep" * as_sweep
        yield line, partial(tuning_runs_out, plan, backend, options, as_sweep=as_sweep)


def serving_jobs(random, servers):
    """Each at the batch limit that `plan` advises for a drawn budget, or within `MOST_PIECES`."""
    for options, server in itertools.cycle(itertools.product(ALLOCATORS, servers)):
        backend, limit = CUTLASS if server == "plugin" else server, 0
        while not limit:
            budget_mib = int(2 ** random.uniform(9.5, 15))
            flags = f"PYTORCH_CUDA_ALLOC_CONF={options} {SERVERS[server]} --memory-budget {budget_mib}MiB"
            line, plan = draw_plan(random, backend, flags, 8 * GIB)
            call = plan.call_with(backend)
            limit = call.safe_max_num_batched_tokens
        if call.in_pieces:
            limit = min(limit, max(1, MOST_PIECES * call.piece_tokens // plan.job.deployment.senders))
        line += f" --max-num-batched-tokens {limit}"
        engine = plan_line(line).call_with(backend)
        assert engine.verdict is Verdict.FITS, line
        yield line, partial(serving_runs_out, engine, options, Random(line))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tuning", type=int, default=0, help="how many jobs")
    parser.add_argument("--serving", type=int, default=0, help="how many jobs")
    parser.add_argument("--without", nargs="*", default=(), help="backends to leave out")
    arguments = parser.parse_args()
    os.environ["TRTLLM_DG_NVCC_COMPILER"] = sys.executable  # only looked for, never run
    import_engines()
    leave_out_kernels()
    kinds = {"tuning": (tuning_jobs, TUNED), "serving": (serving_jobs, SERVERS)}
    for kind, (draw, names) in kinds.items():
        names = [name for name in names if name not in arguments.without]
        jobs = itertools.islice(draw(Random(arguments.seed), names), getattr(arguments, kind))
        for number, (line, runs_out) in enumerate(jobs):
            record = {"kind": kind, "job": line, "ran_out": runs_out()}
            if number < len(names):
                record["ran_out_with_less"] = runs_out(share=CONTROL_SHARE)
            print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
