"""Part 1: the GPU tests, replays compared bit for bit at real sizes, and compute-sanitizer."""

import importlib.util
import shutil
import sys
from functools import partial

import torch

from benchmarks.first_gpu.context import ROOT, Context
from benchmarks.kernel_cases import MODELS
from moe_autotune.backends.triton.features import FeatureCase, check_case, feature_cases, looping_case
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.environment import describe_device
from moe_autotune.selftest import checks
from moe_autotune.selftest.stages import Stage, plan_stages
from moe_autotune.selftest.step import Finding, Step
from moe_autotune.workers.cluster import compiling_slot

_REPLAYS = 200
_MOST_REPLAYED_TOKENS = 4096  # the float32 reference of a larger batch takes too long
_SANITIZERS = ("memcheck", "racecheck")
_SANITIZER_SHARES = 6  # it slows a kernel down a hundredfold, so several processes share the cases
_LIMIT_S = 300


def stages(context: Context) -> list[Stage]:
    no_pytest = None if importlib.util.find_spec("pytest") else "needs pytest"
    no_sanitizer = None if shutil.which("compute-sanitizer") else "needs compute-sanitizer"
    self_test = plan_stages(context.environment, context.device, context.folder)[0].steps
    memory = [step for step in self_test if step.name.startswith("memory: triton") and not step.skipped]
    sanitizers = [
        Step(f"{tool}: share {share + 1}", partial(sanitized, context, tool, share), no_sanitizer, _LIMIT_S)
        for tool in _SANITIZERS
        for share in range(_SANITIZER_SHARES)
    ]
    return [
        Stage([Step("tests", partial(gpu_tests, context), no_pytest, _LIMIT_S)], parallel=False),
        Stage([*(_replay_step(context, model) for model in context.models), *memory, *sanitizers], parallel=True),
    ]


def gpu_tests(context: Context) -> Finding:
    # The self-test's own needs an idle GPU, so its steps run in this part and in the next.
    files = [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if path.parent.name not in ("selftest", "rehearsal")
    ]
    # Other files import packages that a bare machine lacks.
    marked = [
        path for path in files if any(word in path.read_text() for word in ("mark.gpu", "import DEVICES", " DEVICES,"))
    ]
    processes = ["-n", str(compiling_slot().compile_workers)] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-rs", "--durations=10", *processes, *marked]
    return Finding(context.run_logged("tests", command))


def _replay_step(context: Context, model: str) -> Step:
    space = TritonSpace(MODELS[model], context.environment.device)
    skipped = space.unsupported()
    sizes = [] if skipped else [tokens for tokens in context.sizes if tokens <= _MOST_REPLAYED_TOKENS]
    cases = [FeatureCase(model, space, space.default(tokens), tokens, None) for tokens in sizes]
    return Step(f"replays: {model}", partial(checks.triton_kernels, cases, context.device, _REPLAYS), skipped, _LIMIT_S)


def sanitized(context: Context, tool: str, share: int) -> Finding:
    command = [
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),  # or a stray access would land in the allocator's spare memory
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *("--kernel-name", "regex=up_gemm|down_gemm|_routes|quantize_rows|activate_partial_sums"),
        *(sys.executable, "-m", __name__, tool, str(share)),
    ]
    return Finding(context.run_logged(f"{tool}-{share + 1}", command))


def _check_share(tool: str, share: int) -> None:
    """Under the sanitizer."""
    device = torch.device("cuda")
    cases = feature_cases(describe_device(device))[share::_SANITIZER_SHARES]
    for case in map(looping_case, cases):
        if case.skipped:
            continue
        if tool == "racecheck":  # it takes minutes over the whole batch, and looks only inside one program
            case = case._replace(tokens=min(case.tokens, 42))
        if reason := check_case(case, device):
            sys.exit(f"{case.name}: {reason}")
        print(f"{case.name}: right", flush=True)


if __name__ == "__main__":
    _check_share(sys.argv[1], int(sys.argv[2]))
