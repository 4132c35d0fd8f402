"""Our compiled kernels beside the installed vLLM's. These are static figures, not timings, and need no GPU.

    python benchmarks/kernel_static.py [--gpu H200] [--models qwen3-30b-a3b] [--tokens 1 4096]
    python benchmarks/kernel_static.py --options    # what each option of a tactic changes

docs/status.md says how each figure is found.
"""

import argparse
import importlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from kernel_cases import MODELS, add_case_options
from kernel_figures import Traffic, main_loop_instructions, our_bytes, traffic
from kernel_options import OPTION_COLUMNS, option_rows

from moe_autotune.backends import make_runner, make_space
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.device import Device
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import MIB
from moe_autotune.core.versions import installed_versions
from moe_autotune.kernels.triton.binaries import Binary, compiling_for, resources
from moe_autotune.kernels.triton.schedule import Schedule, Tiling
from moe_autotune.readers.gpus import read_gpu

META = torch.device("meta")
COLUMNS = ("Tokens", "Kernels", "Launches", "Moved MiB", "Workspace MiB", "Up tile", "Registers", "Main loop")


def vllm_bytes(problem: Problem, sizes: Traffic) -> int:
    """Its quantization and activation pass over every row. Its GEMMs and sum are counted for local rows only."""
    item = 1 if problem.format.is_fp8 else 2
    inputs = 3 * sizes.hidden * (item == 1) + item * sizes.local_hidden
    between = (4 + item) * (sizes.activations + sizes.local_activations)
    return sizes.weight_bytes + inputs + between + 4 * sizes.local_results + 2 * sizes.hidden


def vllm_launches(problem: Problem, tokens: int) -> int:
    """From the source of vLLM 0.35: sorting, two GEMMs, the activation, the sum, and in FP8 quantization."""
    routes, experts = tokens * problem.top_k, problem.num_experts
    sorts_at_once = (routes < 1024 and experts <= 64) or (4 * routes <= experts and problem.ep_size == 1)
    return (1 if sorts_at_once else 2) + 4 + problem.format.is_fp8


def figures(gemms: list[Binary]) -> tuple[str, str]:
    """Registers and main-loop instructions, each as up / down."""
    registers = (f"{use.registers}{'+spill' * bool(use.spill_bytes)}" for use in map(resources, gemms))
    return " / ".join(registers), " / ".join(str(main_loop_instructions(gemm) or "-") for gemm in gemms)


def tile_text(rows: int, weight_rows: int, depth: int, **features: object) -> str:
    return ", ".join([f"{rows}x{weight_rows}x{depth}", *(name for name, on in features.items() if on)])


def our_row(name: str, runner: TritonRunner, tactic: Tactic, tokens: int) -> tuple[object, ...]:
    space = runner.space
    with compiling_for(space.device.arch):
        binaries = runner.layer(tactic).binaries
    schedule = space.schedule(tactic)
    up, moved = schedule.up, our_bytes(space.problem, schedule, traffic(space.problem, tokens))
    features = {"swap": up.swap_ab, "TMA": up.tma, "persistent": up.persistent}
    tile = tile_text(up.block_m, space.gemms[0].weight_rows(up), up.block_k, **features)
    gemms = [binary for binary in binaries if binary.name.endswith("_gemm")]
    return tokens, name, len(binaries), moved / MIB, space.workspace_bytes(tokens) / MIB, tile, *figures(gemms)


def vllm_case(problem: Problem, gpu: Device, tokens: int) -> tuple[tuple[object, ...], dict[str, Any]]:
    """vLLM's row, with its own table for that GPU if it ships one, and the options of its first launch."""
    runner: Any = make_runner(make_space("vllm_triton", problem, gpu), META)
    kernels = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    kernels.get_moe_configs.cache_clear()
    with mock.patch.object(kernels, "get_device_name_as_file_name", lambda: gpu.name.replace(" ", "_")):
        runner.prepare()
        launches = runner.launches(runner.candidates(tokens).default, tokens)
    with compiling_for(gpu.arch):
        gemms = [kernel.warmup(*args, grid=(1,), **options) for kernel, args, options in launches]
    options = launches[0].options
    sizes = (options[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    tile = tile_text(*sizes, swap=options.get("SWAP_AB"), TMA=options.get("USE_TMA_B"))
    moved, workspace = vllm_bytes(problem, traffic(problem, tokens)), runner.space.workspace_bytes(tokens)
    return (
        tokens,
        "vLLM",
        vllm_launches(problem, tokens),
        moved / MIB,
        workspace / MIB,
        tile,
        *figures(gemms),
    ), options


def with_vllm_tile(space: TritonSpace, options: dict[str, Any], tokens: int) -> Tactic:
    """So that loops are compared for equal work."""
    rows, weight_rows, depth = (options[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
    rest = depth, options.get("num_warps", 4), options.get("num_stages", 3)
    features = {"swap_ab": bool(options.get("SWAP_AB")), "tma": bool(options.get("USE_TMA_B"))}
    up, down = (Tiling(rows, weight_rows // gemm.rows_per_column, *rest, **features) for gemm in space.gemms)
    return space.tactic(Schedule(up, down, sort=space.schedule(space.default(tokens)).sort))


def rows_for(problem: Problem, gpu: Device, tokens: int, has_vllm: bool) -> Iterator[tuple[object, ...]]:
    runner = TritonRunner(TritonSpace(problem, gpu), META)
    if has_vllm:
        row, options = vllm_case(problem, gpu, tokens)
        yield row
        if not runner.space.rejects(alike := with_vllm_tile(runner.space, options, tokens), tokens):
            yield our_row("ours, same tile", runner, alike, tokens)
    yield our_row("ours, default", runner, runner.space.default(tokens), tokens)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for row in rows:
        cells = (f"{cell:,.1f}" if type(cell) is float else str(cell) for cell in row)
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", default="H200", help="a GPU preset; vLLM ships the most tables for the default")
    parser.add_argument("--options", action="store_true", help="compare tactics with and without each option instead")
    add_case_options(parser, tokens=[1, 256, 4096])
    options, versions = parser.parse_args(), installed_versions()
    if options.options:
        print(f"Static figures, not timings. Compiled by Triton {triton.__version__}.\n")
        print_table(OPTION_COLUMNS, option_rows())
        return
    logging.disable(logging.WARNING)  # vLLM reports each optional module that it lacks
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM would put placeholders in Triton's place
    try:
        gpu, vllm = read_gpu(options.gpu, Path()), versions.get("vllm", "not installed")
        print(f"Static figures, not timings. Compiled for {gpu.name} by Triton {triton.__version__}; vLLM {vllm}.")
        for model in options.models:
            print(f"\n{model}: {MODELS[model]}\n")
            if reason := TritonSpace(MODELS[model], gpu).unsupported():
                print(f"Skipped: the Triton backend {reason}.")
                continue
            by_size = (rows_for(MODELS[model], gpu, tokens, "vllm" in versions) for tokens in options.tokens)
            print_table(COLUMNS, itertools.chain.from_iterable(by_size))
    except MoeAutotuneError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
