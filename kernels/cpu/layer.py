"""The layer around the GEMMs: sort rows by expert, multiply, activate, multiply, and sum each token's rows."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_autotune.core.problem import Activation, Problem
from moe_autotune.kernels.cpu.gemms import GEMMS, expert_slices
from moe_autotune.kernels.weights import Batch


def sorted_moe(
    problem: Problem,
    gemm: str,
    weights: Mapping[str, Tensor],
    batch: Batch,
    first_expert: int,
    buffers: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """This rank's partial sum [T, H]. With R = T * k, the buffers are [R + 1, H], [R, N] and float32 scratch."""
    # With cold caches each torch call costs about 1% of a decode step, so there are as few as possible.
    sorted_ids, order = batch.topk_ids.flatten().sort(stable=True)
    edges = torch.arange(first_expert, first_expert + problem.num_local_experts + 1, dtype=sorted_ids.dtype)
    starts = torch.searchsorted(sorted_ids, edges)
    low, *_, high = starts.tolist()  # other ranks' rows, and ids of -1, lie on either side
    if not (count := high - low):
        return torch.zeros_like(batch.hidden)
    if low:
        starts -= low
    rows, up, scratch = buffers[0][:count], buffers[1][:count], buffers[2]

    def project(name: str, values: Tensor, out: Tensor) -> None:
        GEMMS[gemm](values, weights[f"{name}_weight"], starts, out, scratch)
        for expert, own in expert_slices(starts) if problem.has_bias else ():
            out[own] += weights[f"{name}_bias"][expert]

    torch.index_select(batch.hidden, 0, order[low:high] // problem.top_k, out=rows)
    project("gate_up", rows, up)
    project("down", _activate_in_place(problem.activation, up), rows)

    positions = torch.empty_like(order).scatter_(0, order, torch.arange(-low, len(order) - low))
    positions, shares = positions.view(-1, problem.top_k), batch.topk_weights.to(rows.dtype)
    if count < len(order):
        foreign = (positions < 0) | (positions >= count)
        buffers[0][count].zero_()  # what those slots read
        positions, shares = positions.masked_fill_(foreign, count), shares.masked_fill(foreign, 0)
    return F.embedding_bag(positions, buffers[0], mode="sum", per_sample_weights=shares)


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
