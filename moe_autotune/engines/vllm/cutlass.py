"""What vLLM can bring to FlashInfer's CUTLASS kernel."""

from moe_autotune.backends.flashinfer_cutlass.padding import shape_refusal
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Problem


def cutlass_refusal(problem: Problem) -> str | None:
    """Why vLLM 0.35 would not run this problem through the kernel, though `TunedMoE` does."""
    if problem.has_bias and problem.precision is not Precision.MXFP4:
        return "it passes biases only with mxfp4 weights"
    return shape_refusal(problem)
