"""Makes CPU tactics misbehave inside a real worker."""

import ctypes
import time

import torch

from moe_autotune.backends.cpu.runner import CpuRunner


def sabotage(**faults):
    """Each keyword is a tactic's `gemm`, and its value a fault."""
    run, state = CpuRunner.run, {"poisoned": False}

    def faulty_run(self, tactic, packed, batch, out, workspace, first_expert):
        fault = faults.get(tactic.params["gemm"])
        state["poisoned"] |= fault == "sticky"
        if state["poisoned"]:
            raise RuntimeError("CUDA error: an illegal instruction was encountered")
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "memory" and len(out) > 2:
            raise MemoryError
        time.sleep(3600 if fault == "hang" else 0)
        run(self, tactic, packed, batch, out, workspace, first_expert)
        if fault == "nan":
            out[-1, -1] = torch.nan

    CpuRunner.run = faulty_run
