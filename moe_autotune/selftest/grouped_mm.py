"""A MoE layer of PyTorch's `grouped_mm`, as a rival to be timed. It has no tactics, so no registry lists it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Candidates, Space
from moe_autotune.core.formats import Precision
from moe_autotune.core.tactic import Tactic
from moe_autotune.kernels.reference import activate
from moe_autotune.kernels.weights import Batch, ExpertWeights


class GroupedMmSpace(Space):
    name = "grouped_mm"
    runner = f"{__name__}:GroupedMmRunner"
    depends_on = ("torch",)

    @property
    def device_kind(self) -> str:  # type: ignore[override]
        return self.device.kind

    def _unsupported(self) -> str | None:
        problem = self.problem
        if problem.precision is not Precision.BF16 or problem.hidden_size % 8 or problem.intermediate_size % 8:
            return "takes only bf16, in rows that are a multiple of 16 bytes"
        if self.device.is_gpu and not self.device.has_wide_mma:
            return f"waits for the device on sm_{self.device.arch}, so it cannot be timed in a CUDA graph"
        return None

    def default(self, tokens: int) -> Tactic:
        return Tactic(self.name, {})

    def candidates(self, tokens: int) -> Candidates:
        return Candidates(self.default(tokens))

    def rejects(self, tactic: Tactic, tokens: int) -> str | None:
        return None

    def workspace_bytes(self, tokens: int) -> int:
        return 0  # it allocates for itself


class GroupedMmRunner(Runner[GroupedMmSpace]):
    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        return weights.tensors()

    def run(
        self, tactic: Tactic, packed: Packed, batch: Batch, out: Tensor, workspace: Tensor, first_expert: int
    ) -> None:
        """Sort, two `grouped_mm` and a sum, in eager PyTorch and without waiting for the device."""
        problem, count = self.problem, self.problem.num_local_experts
        ids = batch.topk_ids.flatten() - first_expert
        remote = (ids < 0) | (ids >= count)
        experts, routes = ids.masked_fill(remote, count).sort()
        ends = torch.searchsorted(experts, torch.arange(count, dtype=ids.dtype, device=ids.device), right=True).int()

        def project(values: Tensor, gemm: str) -> Tensor:
            values = F.grouped_mm(values, packed[f"{gemm}_weight"].mT, offs=ends)
            if problem.has_bias:
                values += packed[f"{gemm}_bias"][experts.clamp(max=count - 1)]
            return values

        values = project(batch.hidden[routes // problem.top_k], "gate_up")
        values = project(activate(problem.activation, values), "down")
        results = torch.empty_like(values).index_copy_(0, routes, values)
        if problem.ep_size > 1:
            results.masked_fill_(remote[:, None], 0)  # `grouped_mm` leaves the rows past its last group unwritten
        route_weights = batch.topk_weights.to(out.dtype)[:, None]
        torch.bmm(route_weights, results.view(len(out), problem.top_k, -1), out=out[:, None])
