"""The sizes that reach the kernel, and the problems that an engine cannot bring to it."""

from dataclasses import replace

from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up

# What the hidden size, a gated intermediate size and an ungated one are rounded up to. Wherever vLLM 0.35 runs
# a shape, these give its padding exactly, so tactics are timed on the GEMMs that it will launch.
_MULTIPLES = {
    Precision.BF16: (8, 8, 8),
    Precision.FP16: (8, 8, 8),
    Precision.FP8: (16, 16, 128),
    Precision.FP8_BLOCK: (128, 128, 128),
    Precision.NVFP4: (32, 64, 128),
    Precision.MXFP4: (128, 128, 128),
}


def padded(problem: Problem) -> Problem:
    """The problem with its sizes rounded up to what the kernel takes."""
    hidden, gated, ungated = _MULTIPLES[problem.precision]
    return replace(
        problem,
        hidden_size=round_up(problem.hidden_size, hidden),
        intermediate_size=round_up(problem.intermediate_size, gated if problem.gated else ungated),
    )


def least_padded(problem: Problem) -> Problem:
    """As SGLang pads. It differs from `padded` only in an ungated FP8 layer, where 16 is enough for the kernel."""
    if problem.precision is not Precision.FP8:
        return padded(problem)
    return replace(padded(problem), intermediate_size=round_up(problem.intermediate_size, 16))


def tactics_carry_over(problem: Problem) -> bool:
    """Whether every tactic that runs at `padded` sizes also runs at `least_padded` ones."""
    # Blackwell's tactics without a TMA epilogue raise unless an ungated GEMM1 writes rows of whole 256 bits.
    return problem.precision is not Precision.FP8 or problem.gated or least_padded(problem).up_size % 32 == 0


def shape_refusal(problem: Problem) -> str | None:
    """The shapes that neither engine brings into a form that the kernel takes."""
    kernel, precision = padded(problem), problem.precision
    pads_intermediate = precision is Precision.FP8 or (precision is Precision.NVFP4 and not problem.gated)
    if precision is not Precision.MXFP4:
        if kernel.hidden_size != problem.hidden_size:
            return f"it does not pad a hidden size of {problem.hidden_size}"
        if kernel.intermediate_size != problem.intermediate_size and not pads_intermediate:
            return f"it does not pad an intermediate size of {problem.intermediate_size}"
    if problem.num_experts % problem.ep_size:
        return f"the kernel takes every rank to hold as many experts, and {problem.num_experts} do not split evenly"
    return None
