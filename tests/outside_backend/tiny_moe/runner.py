import torch

from moe_autotune.backends.runner import Runner
from moe_autotune.kernels.reference import activate


class TinyRunner(Runner):
    def pack(self, weights, *, consume=False):
        return weights.tensors()

    def run(self, tactic, packed, batch, out, workspace, first_expert):
        total = torch.zeros_like(out, dtype=torch.float32)
        for expert in sorted(range(self.problem.num_local_experts), reverse=tactic.params["order"] == "falling"):
            share = (batch.topk_weights * (batch.topk_ids == first_expert + expert)).sum(1, keepdim=True)
            up = batch.hidden.float() @ packed["gate_up_weight"][expert].float().T
            total += share * (activate(self.problem.activation, up) @ packed["down_weight"][expert].float().T)
        out.copy_(total)
