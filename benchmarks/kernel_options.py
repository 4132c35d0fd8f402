"""For `kernel_static.py --options`: each option of a tactic, off and on, by the figure that it is meant to change."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from kernel_cases import MODELS
from kernel_figures import count, machine_code, main_loop

from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.tactic import Params, Tactic
from moe_autotune.core.units import KIB
from moe_autotune.kernels.triton.binaries import Binary, compiling_for, resources
from moe_autotune.kernels.triton.overlap import WAITS_LATE
from moe_autotune.readers.gpus import read_gpu

OPTION_COLUMNS = ("Option", "Layer", "Tokens", "GPU", "Figure", "Without", "With", "Registers")


class Built:
    """One tactic's launches for one batch, and the binary of one of its GEMMs."""

    def __init__(self, runner: TritonRunner, tactic: Tactic, tokens: int, gemm: str) -> None:
        self.space, self.tokens = runner.space, tokens
        self.schedule = self.space.schedule(tactic)
        layer = runner.layer(tactic)
        self.launches = layer.meta_launches(tokens)
        names = [step.name for step in self.space.builds(tactic, tokens)]
        self.launch = self.launches[names.index(gemm)]
        with compiling_for(self.space.device.arch):
            self.binary: Binary = layer.compile(self.launch)

    def registers(self) -> str:
        used = resources(self.binary)
        return f"{used.registers}+spill" if used.spill_bytes else str(used.registers)


def blocking_loads(built: Built) -> str:
    """Loads into registers in the up GEMM's main loop"""
    return str(count(main_loop(built.binary), "LDG"))


def programs_and_steps(built: Built) -> str:
    """Programs of the up GEMM x steps of each"""
    programs, splits, _ = built.launch.grid
    steps = built.space.problem.hidden_size // (built.schedule.up.block_k * splits)
    return f"{programs * splits} x {steps}"


def late_waits(built: Built) -> str:
    """Launches that read the routing before they wait"""
    by_name = [dict(zip(launch.kernel.arg_names, launch.args, strict=True)) for launch in built.launches]
    late = [arguments for arguments in by_name if arguments.get("wait") == WAITS_LATE.value]
    return f"{len(late)} of {len(by_name)}"


def shared_kib(built: Built) -> str:
    """Shared KiB of the down GEMM"""
    return f"{resources(built.binary).shared_bytes / KIB:.0f}"


def tma_stores(built: Built) -> str:
    """TMA stores in the down GEMM"""
    return str(count(machine_code(built.binary).splitlines(), "UTMASTG"))


def warps_and_loop(built: Built) -> str:
    """Warps of the down GEMM, and its main loop"""
    return f"{built.binary.metadata.num_warps}, {len(main_loop(built.binary))}"


class Case(NamedTuple):
    change: Params
    model: str
    tokens: int
    figure: Callable[[Built], str]  # whose docstring names it
    base: Params  # changes to the default tactic, with or without the option
    gpu: str = "H200"


_PERSISTENT = {"down_tma": True, "down_persistent": 1, "down_stages": 3}
_CASES = (
    Case({"up_scales_ahead": True}, "deepseek-v3-ep8", 4096, blocking_loads, {}),
    Case({"up_split_k": 4}, "deepseek-v3-tp8", 1, programs_and_steps, {}),
    Case({"late_wait": True}, "deepseek-v3-tp8", 1, late_waits, {"pdl": True}),
    Case({"down_subtiles": 4}, "qwen3-30b-a3b", 4096, shared_kib, _PERSISTENT),
    Case({"down_tma_store": True}, "qwen3-30b-a3b", 4096, tma_stores, {"down_subtiles": 4}),
    Case({"down_flatten": False}, "qwen3-30b-a3b", 4096, shared_kib, _PERSISTENT),
    Case({"down_warp_specialize": True}, "mixtral-8x7b", 4096, warps_and_loop, {"down_tma": True}, "B200"),
)


def option_rows() -> Iterator[tuple[object, ...]]:
    for case in _CASES:
        space = TritonSpace(MODELS[case.model], read_gpu(case.gpu, Path()))
        runner = TritonRunner(space, torch.device("meta"))
        without = space.default(case.tokens).changed(case.base)
        with_it = without.changed(case.change)
        ((name, value),) = case.change.items()
        heading = f"`{name}={value}`", case.model, case.tokens, case.gpu, case.figure.__doc__
        if reason := space.rejects(with_it, case.tokens) or runner.cannot_run(with_it):
            yield *heading, "-", reason, "-"
            continue
        gemm = "gate_up" if name.startswith("up_") else "down"
        pair = [Built(runner, tactic, case.tokens, gemm) for tactic in (without, with_it)]
        yield *heading, *map(case.figure, pair), " / ".join(built.registers() for built in pair)
