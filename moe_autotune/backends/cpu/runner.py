"""Runs the CPU tactics."""

import dataclasses

import torch

from moe_autotune.backends.cpu.space import CpuSpace
from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Candidates
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.kernels.cpu.layer import sorted_moe
from moe_autotune.kernels.cpu.native import build_grouped_gemm
from moe_autotune.kernels.weights import Batch, ExpertWeights


class CpuRunner(Runner[CpuSpace]):
    _native_failure: str | None = None

    def prepare(self) -> None:
        try:
            if "native" in self.space.gemms():
                build_grouped_gemm()
        except UnavailableError as error:
            self._native_failure = str(error)

    def missing_tool(self, tactic: Tactic) -> str | None:
        return self._native_failure if tactic.params["gemm"] == "native" else None

    def candidates(self, tokens: int) -> Candidates:
        offered = self.space.candidates(tokens)
        stage = tuple(params for params in offered.stages[0] if not self.missing_tool(offered.default.changed(params)))
        return dataclasses.replace(offered, stages=(stage,))

    def notes(self, tokens: int) -> list[str]:
        return [self._native_failure] if self._native_failure else []

    def workspace_bytes(self, tokens: int) -> int:
        return sum(self.space.buffer_bytes(tokens))

    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        # GEMMs take a matrix or its transpose as it lies, but would copy any other view on every call.
        return {name: t if t.mT.is_contiguous() else t.contiguous() for name, t in weights.tensors().items()}

    def run(
        self,
        tactic: Tactic,
        packed: Packed,
        batch: Batch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        problem, count = self.problem, batch.topk_ids.numel()
        sizes = self.space.buffer_bytes(len(out))
        rows, up, scratch = workspace[: sum(sizes)].split(sizes)
        buffers = (
            rows.view(out.dtype)[: (count + 1) * problem.hidden_size].view(count + 1, -1),
            up.view(out.dtype)[: count * problem.up_size].view(count, -1),
            scratch.view(torch.float32),
        )
        out.copy_(sorted_moe(problem, str(tactic.params["gemm"]), packed, batch, first_expert, buffers))
