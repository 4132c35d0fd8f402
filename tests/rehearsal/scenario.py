"""What the rehearsal's scenarios share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from moe_autotune import Problem
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING
from moe_autotune.kernels.reference import mismatch, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch, synthetic_weights
from moe_autotune.runtime import TunedMoE

REHEARSE = Path(__file__).parent / "rehearse"
NAME = "Stand-in H100 with made-up timings"
# The smallest sizes that block FP8 takes. Scenarios that use the same ones share their Triton builds.
SIZES = {"num_experts": 8, "top_k": 2, "hidden_size": 256, "intermediate_size": 128}
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


def small_problem(precision="bf16"):
    return Problem(**SIZES, precision=precision)


def job_flags(precision="bf16"):
    sizes = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
    return [*sizes, f"--precision={precision}"]


def tune_arguments(backend, precision, cap, folder):
    search = [f"--backend={backend}", f"--tune-max-num-tokens={cap}", "--effort=quick"]
    return ["tune", *job_flags(precision), *search, f"--output={folder}"]


def run(*command, **variables):
    """In a process of its own, since CUDA reads its variables once and some of its errors outlast the call."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)


def output_of(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def command_record(*arguments, **variables):
    """What a command of ours prints with --json."""
    return json.loads(output_of(sys.executable, "-m", "moe_autotune", *arguments, "--json", **variables))


def failed_trials(result):
    """Pruning is the search's own choice. Any other rejection means that a tactic could not run, or was wrong."""
    return [rejection for rejection in result.rejections if not rejection.reason.startswith("pruned")]


def check_serving(cache, device, rounding=DEFAULT_ROUNDING):
    """`TunedMoE` is right at, between and above its buckets: eagerly, and when a graph replays on new inputs."""
    problem = cache.problem
    weights = synthetic_weights(problem, device)
    layer = TunedMoE(cache, *weights)
    layer.warm_up()
    for tokens in (1, cache.buckets[-1], cache.buckets[-1] + 1, 2 * layer.piece_tokens + 1):
        batch = synthetic_batch(problem, tokens, device)
        assert mismatch(problem, layer(*batch), reference_moe(problem, weights, batch, 0, rounding), rounding) is None

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            out = layer(*batch)
        for _ in range(2):
            batch.topk_ids.copy_((batch.topk_ids + 1) % problem.num_experts)
            graph.replay()
            assert mismatch(problem, out, reference_moe(problem, weights, batch, 0, rounding), rounding) is None
