"""What SGLang can bring to FlashInfer's CUTLASS kernel."""

from moe_autotune.backends.flashinfer_cutlass.padding import least_padded, padded, shape_refusal, tactics_carry_over
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem

_PRECISIONS = (Precision.BF16, Precision.FP16, Precision.FP8, Precision.NVFP4)


def cutlass_refusal(problem: Problem) -> str | None:
    """Why SGLang 1.0.1 could not run this problem through the kernel with our tactics."""
    if problem.precision not in _PRECISIONS or problem.has_bias:
        return f"it takes {', '.join(_PRECISIONS)} without biases"
    if not tactics_carry_over(problem):
        theirs, ours = least_padded(problem).intermediate_size, padded(problem).intermediate_size
        return f"it passes an intermediate size of {theirs}, which not every tactic tuned at {ours} takes"
    return shape_refusal(problem)
