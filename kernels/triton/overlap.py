"""Programmatic dependent launch (PDL), which lets a kernel start while the one before it still runs.

A kernel starts once every program of the one before has called `await_earlier_kernels` or ended. In each of our
kernels program 0 makes that call, which waits first. Two things follow, for any number of launches and layers:

- After its own wait, a program finds every earlier kernel finished, exactly as without PDL. It stores only then.
- Before its wait, it finds every kernel finished but the last. So it may read what that one does not write, unless
  it is the first launch of a call, which follows a kernel that we know nothing of.

Kernels with a `wait` argument take the place of their wait from it, so that one binary serves with and without PDL
and the choice costs the tuner no builds. It is None in a binary that has no wait at all.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

NEVER_WAITS = tl.constexpr(0)
WAITS_FIRST = tl.constexpr(1)
WAITS_LATE = tl.constexpr(2)


@triton.jit
def await_earlier_kernels(PDL: tl.constexpr):
    """Waits until the previous kernel has finished and its stores are visible, then lets the next one start."""
    if PDL:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def wait_first(wait):
    if wait is not None:  # noqa: SIM102 - only the outer test is settled at compile time
        if wait == WAITS_FIRST:
            await_earlier_kernels(True)


@triton.jit
def wait_late(wait):
    if wait is not None:  # noqa: SIM102
        if wait == WAITS_LATE:
            await_earlier_kernels(True)


@triton.jit
def load_routing(pointers, mask, other, wait):
    """Before the wait it goes past L1, which nothing promises to have cleared of an earlier layer's values."""
    if wait is None:
        values = tl.load(pointers, mask=mask, other=other)
    elif wait == WAITS_LATE:
        values = tl.load(pointers, mask=mask, other=other, cache_modifier=".cg")
    else:
        values = tl.load(pointers, mask=mask, other=other)
    return values


@triton.jit
def prefetch(pointers):
    """Asks for each pointer's line of 128 bytes to be brought into L2. It does not wait, and cannot fault."""
    addresses = pointers.to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
