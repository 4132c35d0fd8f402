"""Workspace sizes that FlashInfer 0.7.6.post1's own host code gave. benchmarks/flashinfer_workspace.py records them."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from moe_autotune import Activation, Problem
from moe_autotune.core.device import Device


class Case(NamedTuple):
    precision: str
    arch: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    ep_size: int
    is_gated: int
    fuses_finalize: int
    tokens: int
    sm_count: int

    def problem(self):
        return Problem(
            num_experts=self.num_experts,
            top_k=self.top_k,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            precision=self.precision,
            activation=Activation() if self.is_gated else Activation("relu2", gated=False),
            ep_size=self.ep_size,
            deterministic=not self.fuses_finalize,
        )

    def device(self):
        return Device(name="GPU", arch=self.arch, sm_count=self.sm_count)


@functools.cache
def recorded_sizes():
    """For each case: the bytes of a call, and of profiling GEMM1 and GEMM2."""
    _, *rows = csv.reader(Path(__file__).with_name("workspace_bytes.csv").read_text().splitlines())
    return {Case(row[0], *map(int, row[1:-3])): list(map(int, row[-3:])) for row in rows}
