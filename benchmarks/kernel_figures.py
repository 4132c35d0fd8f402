"""The static figures of one tactic: the bytes that it must move, and what its machine code holds."""

import re
from typing import NamedTuple

import triton

from moe_autotune.core.problem import Problem
from moe_autotune.kernels.triton.binaries import Binary, dump
from moe_autotune.kernels.triton.schedule import Schedule, up_quantizes
from moe_autotune.measure.routing import Routing, route


class Traffic(NamedTuple):
    """What one balanced batch asks of this rank, in values."""

    weight_bytes: int
    hidden: int  # of every token
    local_hidden: int  # of the tokens with a local route
    activations: int  # of every route
    local_activations: int
    local_results: int


def traffic(problem: Problem, tokens: int) -> Traffic:
    ids = route(problem, Routing(exponent=None), tokens, seed=0)
    local = ids < problem.num_local_experts
    local_routes = int(local.sum())
    local_tokens = int(local.any(1).sum())
    return Traffic(
        weight_bytes=len(ids[local].unique()) * problem.expert_bytes,
        hidden=tokens * problem.hidden_size,
        local_hidden=local_tokens * problem.hidden_size,
        activations=ids.numel() * problem.intermediate_size,
        local_activations=local_routes * problem.intermediate_size,
        local_results=local_routes * problem.hidden_size,
    )


def our_bytes(problem: Problem, schedule: Schedule, sizes: Traffic) -> int:
    """Per value: 2 bytes to read it, 4 to write and read it, and 2 more for a pass through FP8. Not for split-K."""
    apart = problem.format.is_fp8 and not schedule.inline_quantize
    activation_bytes = 2 if up_quantizes(problem, schedule.up) else 4 + 2 * apart
    inputs = (2 + 2 * apart) * sizes.local_hidden + activation_bytes * sizes.local_activations
    return sizes.weight_bytes + inputs + 4 * sizes.local_results + 2 * sizes.hidden


def machine_code(binary: Binary) -> str:
    return dump(binary, triton.knobs.nvidia.nvdisasm.path, "-c")


def main_loop(binary: Binary) -> list[str]:
    """The shortest loop of the SASS that multiplies matrices; empty if it was unrolled or holds the epilogue."""
    instructions: list[str] = []
    labels, loops = {}, []
    for line in machine_code(binary).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*);", line):
            instructions.append(instruction[1])
            # A retry of a barrier also jumps back, but from past the kernel's exit.
            if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
                loops.append(instructions[labels[branch[1]] :])
    main = [loop for loop in loops if count(loop, r"\w*MMA") and not count(loop, "STG|EXIT")]
    return min(main, key=len, default=[])


def main_loop_instructions(binary: Binary) -> int | None:
    return len(main_loop(binary)) or None


def count(instructions: list[str], names: str) -> int:
    """How many instructions have one of those names, given as a regular expression."""
    return sum(bool(re.search(rf"\b({names})\b", instruction)) for instruction in instructions)
