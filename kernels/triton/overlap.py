"""Programmatic dependent launch, which lets a kernel be set up while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_earlier_kernels(PDL: tl.constexpr):
    """Every kernel calls this before it touches memory.

    No race: the wait ends once the previous kernel has finished and its stores are visible, and that kernel
    waited likewise. So memory is used in stream order, exactly as without PDL.
    """
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()
