"""The MoE layer in plain float32 PyTorch, sharing no code with any kernel, and how close a kernel must come."""

import math

import torch
import torch.nn.functional as F

from moe_autotune.kernels.quantization import dequantize_weight, round_input
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, hidden_dtype
from moe_autotune.problem import Activation, Precision, Problem

# Relative error in the 2-norm. The quantized limits leave room for values that land on the other side of a
# rounding boundary, yet are below the error of skipping input quantization (FP8 4.5%, NVFP4 16%).
TOLERANCES = {
    Precision.FP32: 2e-5,
    Precision.FP16: 2e-3,
    Precision.BF16: 1.2e-2,
    Precision.FP8: 3e-2,
    Precision.FP8_BLOCK: 3e-2,
    Precision.MXFP4: 3e-2,
    Precision.NVFP4: 8e-2,
}
# One row is noisier than the whole, but a single wrong row must not hide among thousands of right ones.
_ROW_ALLOWANCE = 3


def reference_moe(problem: Problem, weights: ExpertWeights, batch: Batch, first_expert: int = 0) -> torch.Tensor:
    """This rank's partial sum, float32 [T, H]. It dequantizes one expert's matrix at a time."""
    out = torch.zeros_like(batch.hidden, dtype=torch.float32)
    for expert in range(problem.num_local_experts):
        token, slot = torch.where(batch.topk_ids == first_expert + expert)
        if len(token):
            up = _project(problem, weights.gate_up, expert, batch.hidden[token].float())
            activated = activate(problem.activation, up)
            if problem.precision.quantized:  # kernels quantize from the hidden type, not from float32
                activated = activated.to(hidden_dtype(problem)).float()
            result = _project(problem, weights.down, expert, activated)
            out.index_add_(0, token, result * batch.topk_weights[token, slot, None])
    return out


def mismatch(problem: Problem, out: torch.Tensor, expected: torch.Tensor) -> str | None:
    """How `out` [T, H] differs from the reference's result by more than the precision allows, or None."""
    return mismatch_by_rows(problem, (out.float() - expected).norm(dim=1), expected.norm(dim=1))


def mismatch_by_rows(problem: Problem, error_norms: torch.Tensor, expected_norms: torch.Tensor) -> str | None:
    """As `mismatch`, from the norm of each row's error and of its expected value."""
    if broken := int((~error_norms.isfinite()).sum()):
        return f"{broken} of {len(error_norms)} rows hold NaN or infinity, or were never written"
    if stray := int(((expected_norms == 0) & (error_norms > 0)).sum()):
        return f"{stray} rows with no local expert are not zero"
    if not (live_rows := int(expected_norms.count_nonzero())):
        return None
    tolerance, total = TOLERANCES[problem.precision], float(expected_norms.norm())
    if (error := float(error_norms.norm()) / total) > tolerance:
        return f"relative error {error:.2g} is above the limit of {tolerance:g}"
    worst, row = (error_norms / expected_norms.clamp(min=total / math.sqrt(live_rows))).max(0)
    if worst > _ROW_ALLOWANCE * tolerance:
        return f"row {int(row)} has relative error {float(worst):.2g}, above {_ROW_ALLOWANCE * tolerance:g}"
    return None


def _project(problem: Problem, projection: Projection, expert: int, values: torch.Tensor) -> torch.Tensor:
    result = round_input(problem, projection, values) @ dequantize_weight(problem, projection, expert).T
    return result if projection.bias is None else result + projection.bias[expert].float()


def activate(activation: Activation, values: torch.Tensor) -> torch.Tensor:
    if activation.name == "relu2":
        return values.relu() ** 2
    gate, up = values.chunk(2, dim=-1)
    if activation.name != "swiglu":
        return F.gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.beta)
