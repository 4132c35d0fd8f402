"""The layer around the GEMMs: sort rows by expert, multiply, activate, multiply, and sum each token's rows."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_autotune.kernels.cpu.gemms import GEMMS, expert_slices
from moe_autotune.kernels.weights import Batch
from moe_autotune.problem import Activation, Problem


def sorted_moe(
    problem: Problem,
    gemm: str,
    weights: Mapping[str, Tensor],
    batch: Batch,
    first_expert: int,
    buffers: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """This rank's partial sum [T, H]. With R = T * k, the buffers are [R + 1, H], [R, N] and float32 scratch."""
    experts = problem.num_local_experts
    ids = batch.topk_ids.flatten().long() - first_expert
    ids = torch.where(ids < 0, experts, ids).clamp_(max=experts)  # other ranks' rows sort last
    sorted_ids, order = ids.sort(stable=True)
    starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1))
    if not (count := int(starts[-1])):
        return torch.zeros_like(batch.hidden)
    rows, up, scratch = buffers[0][:count], buffers[1][:count], buffers[2]

    def project(name: str, values: Tensor, out: Tensor) -> None:
        GEMMS[gemm](values, weights[f"{name}_weight"], starts, out, scratch)
        for expert, own in expert_slices(starts) if problem.has_bias else ():
            out[own] += weights[f"{name}_bias"][expert]

    torch.index_select(batch.hidden, 0, order[:count] // problem.top_k, out=rows)
    project("gate_up", rows, up)
    project("down", _activate_in_place(problem.activation, up), rows)

    buffers[0][count].zero_()  # what other ranks' slots read
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)).clamp_(max=count))
    shares = batch.topk_weights.flatten().masked_fill(ids == experts, 0).to(rows.dtype)
    bags = torch.arange(0, len(order), problem.top_k)
    return F.embedding_bag(positions, buffers[0], bags, mode="sum", per_sample_weights=shares)


def _activate_in_place(activation: Activation, values: Tensor) -> Tensor:
    if activation.name == "relu2":
        return values.relu_().square_()
    gate, up = values.chunk(2, dim=1)
    if activation.name != "swiglu":
        return torch.ops.aten.gelu_(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none").mul_(up)
    if activation.limit is not None:
        gate.clamp_(max=activation.limit)
        up.clamp_(-activation.limit, activation.limit)
    if activation.beta:
        up += activation.beta
    if activation.alpha == 1:
        return F.silu(gate, inplace=True).mul_(up)
    up *= gate
    return gate.mul_(activation.alpha).sigmoid_().mul_(up)
