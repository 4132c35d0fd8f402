"""The MoE layer in plain float32 PyTorch, sharing no code with any kernel, and how close a kernel must come."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Gemm1Output, Rounding
from moe_autotune.core.formats.rounding import round_groups_through_e4m3
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.kernels.quantization import dequantize_weight, round_input
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection, hidden_dtype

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
def reference_moe(
    problem: Problem,
    weights: ExpertWeights,
    batch: Batch,
    first_expert: int = 0,
    rounding: Rounding = DEFAULT_ROUNDING,
) -> torch.Tensor:
    """This rank's partial sum, float32 [T, H]. It dequantizes one expert's matrix at a time."""
    out = torch.zeros_like(batch.hidden, dtype=torch.float32)
    for expert in range(problem.num_local_experts):
        token, slot = torch.where(batch.topk_ids == first_expert + expert)
        if len(token):
            result = _run_expert(problem, weights, expert, batch.hidden[token].float(), rounding)
            out.index_add_(0, token, result * batch.topk_weights[token, slot, None])
    return out


def mismatch(
    problem: Problem, out: torch.Tensor, expected: torch.Tensor, rounding: Rounding = DEFAULT_ROUNDING
) -> str | None:
    """How `out` [T, H] differs from the reference's result by more than the precision allows, or None."""
    error_norms = (out.float() - expected).norm(dim=1)
    return mismatch_by_rows(problem, error_norms, expected.norm(dim=1), rounding)


def mismatch_by_rows(
    problem: Problem, error_norms: torch.Tensor, expected_norms: torch.Tensor, rounding: Rounding
) -> str | None:
    """As `mismatch`, from the norm of each row's error and of its expected value."""
    if broken := int((~error_norms.isfinite()).sum()):
        return f"{broken} of {len(error_norms)} rows hold NaN or infinity, or were never written"
    if stray := int(((expected_norms == 0) & (error_norms > 0)).sum()):
        return f"{stray} rows with no local expert are not zero"
    if not (live_rows := int(expected_norms.count_nonzero())):
        return None
    tolerance = rounding.tolerance(problem.format)
    total = float(expected_norms.norm())
    limit = tolerance
    if rounding.quantizes_inputs(problem.format):
        # Among a few rows, however often repeated, the noise of one does not average out.
        largest_share = float(expected_norms.max() / expected_norms.unique().norm())
        limit *= math.sqrt(1 + (_ROW_ALLOWANCE**2 - 1) * largest_share**2)
    if (error := float(error_norms.norm()) / total) > limit:
        return f"relative error {error:.2g} is above the limit of {limit:.2g}"
    typical_norm = total / math.sqrt(live_rows)
    worst, row = (error_norms / expected_norms.clamp(min=typical_norm)).max(0)
    if worst > _ROW_ALLOWANCE * tolerance:
        return f"row {int(row)} has relative error {float(worst):.2g}, above {_ROW_ALLOWANCE * tolerance:g}"
    return None


def _run_expert(
    problem: Problem, weights: ExpertWeights, expert: int, hidden: torch.Tensor, rounding: Rounding
) -> torch.Tensor:
    dtype = hidden_dtype(problem)
    up = _multiply(problem, weights.gate_up, expert, hidden, rounding)
    up = _as_activation_reads_it(problem, up, rounding.gemm1_output)
    up = _add_bias(up, weights.gate_up, expert)
    activated = activate(problem.activation, up, dtype if rounding.rounds_gate else None)
    if rounding.stores_activation and rounding.quantizes_inputs(problem.format):
        activated = activated.to(dtype).float()
    if rounding.gemm2_inputs is not None:
        rounding = dataclasses.replace(rounding, inputs=rounding.gemm2_inputs)
    if rounding.input_blocks:
        rounding = dataclasses.replace(rounding, input_blocks=(rounding.input_blocks[1],) * 2)
    result = _multiply(problem, weights.down, expert, activated, rounding)
    return _add_bias(result, weights.down, expert)


def _multiply(
    problem: Problem, projection: Projection, expert: int, values: torch.Tensor, rounding: Rounding
) -> torch.Tensor:
    rounded = round_input(problem, projection, values, rounding)
    return rounded @ dequantize_weight(problem, projection, expert, rounding).T


def _as_activation_reads_it(problem: Problem, sums: torch.Tensor, form: Gemm1Output) -> torch.Tensor:
    """GEMM1's output before its bias, which CUTLASS adds only when it reads the output back."""
    if form is Gemm1Output.FP8:
        halves = sums.split(problem.intermediate_size, dim=-1)
        return torch.cat([round_groups_through_e4m3(half, FP8_BLOCK) for half in halves], dim=-1)
    is_usually_stored = problem.format.is_four_bit and problem.format.quantizes_inputs
    if form is Gemm1Output.STORED or (form is Gemm1Output.OF_FORMAT and is_usually_stored):
        return sums.to(hidden_dtype(problem)).float()
    return sums


def _add_bias(values: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
    return values if projection.bias is None else values + projection.bias[expert].float()


def activate(activation: Activation, values: torch.Tensor, gate_dtype: torch.dtype | None = None) -> torch.Tensor:
    """GEMM1's output, with the gate columns first, to GEMM2's input. The activated gate passes through `gate_dtype`."""
    if activation.name == "relu2":
        return values.relu() ** 2
    gate, up = values.chunk(2, dim=-1)
    if activation.name == "swiglu":
        if activation.limit is not None:
            gate = gate.clamp(max=activation.limit)
            up = up.clamp(-activation.limit, activation.limit)
        gate = gate * torch.sigmoid(activation.alpha * gate)
        up = up + activation.beta
    else:
        gate = F.gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none")
    if gate_dtype is not None:
        gate = gate.to(gate_dtype).to(values.dtype)
    return gate * up
