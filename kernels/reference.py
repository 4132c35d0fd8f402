"""The MoE layer in plain float32 PyTorch, sharing no code with any kernel, and how close a kernel must come."""

import contextlib
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from moe_autotune.kernels.quantization import dequantize_weight, round_input
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, hidden_dtype
from moe_autotune.problem import Activation, Problem

# One row is noisier than the whole, but a single wrong row must not hide among thousands of right ones.
_ROW_ALLOWANCE = 3


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """NVIDIA's PyTorch images turn TF32 on, and a reference with 10 bits of mantissa would fail correct kernels."""
    # By backend: `get_float32_matmul_precision` raises in a process that has used these newer switches.
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@_full_float32()
def reference_moe(problem: Problem, weights: ExpertWeights, batch: Batch, first_expert: int = 0) -> torch.Tensor:
    """This rank's partial sum, float32 [T, H]. It dequantizes one expert's matrix at a time."""
    out = torch.zeros_like(batch.hidden, dtype=torch.float32)
    for expert in range(problem.num_local_experts):
        token, slot = torch.where(batch.topk_ids == first_expert + expert)
        if len(token):
            up = _project(problem, weights.gate_up, expert, batch.hidden[token].float())
            activated = activate(problem.activation, up)
            if problem.format.quantizes_inputs:  # kernels quantize from the hidden type, not from float32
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
    tolerance, total = problem.format.tolerance, float(expected_norms.norm())
    limit = tolerance
    if problem.format.quantizes_inputs:
        # Among a few rows, however often repeated, the noise of one does not average out.
        largest_share = float(expected_norms.max() / expected_norms.unique().norm())
        limit *= math.sqrt(1 + (_ROW_ALLOWANCE**2 - 1) * largest_share**2)
    if (error := float(error_norms.norm()) / total) > limit:
        return f"relative error {error:.2g} is above the limit of {limit:.2g}"
    worst, row = (error_norms / expected_norms.clamp(min=total / math.sqrt(live_rows))).max(0)
    if worst > _ROW_ALLOWANCE * tolerance:
        return f"row {int(row)} has relative error {float(worst):.2g}, above {_ROW_ALLOWANCE * tolerance:g}"
    return None


def _project(problem: Problem, projection: Projection, expert: int, values: torch.Tensor) -> torch.Tensor:
    result = round_input(problem, projection, values) @ dequantize_weight(problem, projection, expert).T
    if problem.format.is_four_bit:  # CUTLASS, the only FP4 kernel here, stores this before it adds the bias
        result = result.to(hidden_dtype(problem)).float()
    return result if projection.bias is None else result + projection.bias[expert].float()


def activate(activation: Activation, values: torch.Tensor) -> torch.Tensor:
    """GEMM1's output, with the gate columns first, to GEMM2's input."""
    if activation.name == "relu2":
        return values.relu() ** 2
    gate, up = values.chunk(2, dim=-1)
    if activation.name != "swiglu":
        return F.gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.beta)
