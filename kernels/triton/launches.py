"""The layer as a list of launches: sort, up GEMM, down GEMM and combine, with quantization between as needed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import triton
from moe_autotune.formats import Precision
from moe_autotune.formats.fp8_block import FP8_BLOCK
from moe_autotune.kernels.triton.activation import ActivationSpec
from moe_autotune.kernels.triton.combine import COMBINE_COLUMNS, combine_routes
from moe_autotune.kernels.triton.gemm import expert_gemm
from moe_autotune.kernels.triton.given_scales import scale_strides
from moe_autotune.kernels.triton.matmul import Operands
from moe_autotune.kernels.triton.quantize import TILE_BLOCKS, Rows, quantize_rows
from moe_autotune.kernels.triton.routing import SORT_WARPS, RouteOrder, sort_routes
from moe_autotune.kernels.triton.schedule import Schedule, Step, Tiling, input_group, steps, up_quantizes
from moe_autotune.kernels.triton.scratch import Scratch, scratch_bytes
from moe_autotune.kernels.weights import Batch, QuantizedBatch, hidden_dtype
from moe_autotune.problem import Problem
from moe_autotune.units import ceil_div
from triton.tools.tensor_descriptor import TensorDescriptor

KERNELS = (sort_routes, quantize_rows, expert_gemm, combine_routes)
_QUANTIZE_PROGRAMS_PER_SM = 16

Weights = Mapping[str, torch.Tensor]  # as `ExpertWeights.tensors` names them


class Scaled(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor | None = None
    scale_strides: tuple[int, int] = (0, 0)  # from row to row, and from group to group


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    args: tuple[Any, ...]  # constants included
    warps: int = 4
    stages: int = 1


class _Call(NamedTuple):
    weights: Weights
    ids: tuple[torch.Tensor, int]  # and the 32-bit words in each
    scratch: Scratch[Any]
    num_routes: int
    first_expert: int


class _Gemm(NamedTuple):
    prefix: str  # of its weights' names
    tiling: Tiling
    operands: Operands
    constants: tuple[Any, ...]


class Sequencer:
    """Lists the launches of one schedule. What does not vary between calls is settled once, here."""

    def __init__(
        self, problem: Problem, schedule: Schedule, weights: Weights, sm_count: int, quantized_hidden: bool = False
    ) -> None:
        self._problem, self._schedule, self._sm_count = problem, schedule, max(sm_count, 1)
        self._steps = {step.name: step for step in steps(problem, schedule, quantized_hidden)}
        self._scaling = {
            Precision.FP8: "channel" if problem.per_channel else "tensor",
            Precision.FP8_BLOCK: "block",
        }.get(problem.precision, "none")
        self._up_quantizes = up_quantizes(problem, schedule.up)
        self._up = self._settle(self._steps["gate_up"], schedule.up, weights)
        self._down = self._settle(self._steps["down"], schedule.down, weights)
        self._hidden_rows = self._rows(problem.hidden_size, problem.top_k)
        self._activation_rows = self._rows(problem.intermediate_size, 0 if schedule.sort else 1)
        fp8, real, item = torch.float8_e4m3fn, torch.float32, hidden_dtype(problem)
        self._dtypes = Scratch(torch.int32, torch.int32, fp8, real, item, fp8, real, item)

    def launches(
        self,
        weights: Weights,
        batch: Batch | QuantizedBatch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> list[Launch]:
        """One for each of the schedule's `steps`."""
        problem, pdl, tokens = self._problem, self._schedule.pdl, out.shape[0]
        scratch, routes = self.carve(workspace, tokens), tokens * problem.top_k
        ids = (batch.topk_ids, batch.topk_ids.element_size() // 4)
        call = _Call(weights, ids, scratch, routes, first_expert)
        launches = []
        if "sort" in self._steps:
            sorting = (*ids, scratch.row_ends, scratch.row_routes, routes, first_expert, pdl)
            launches.append(Launch(sort_routes, (problem.num_local_experts, 1, 1), sorting, SORT_WARPS))

        if isinstance(batch, QuantizedBatch):
            hidden = Scaled(batch.hidden, batch.hidden_scale, scale_strides(problem, batch.hidden_scale, tokens))
        else:
            scales = weights.get("gate_up_input_scale", scratch.hidden_scales)
            hidden = Scaled(batch.hidden, scales, self._by_row(problem.hidden_size))
        if "quantize_hidden" in self._steps:
            launches.append(self._quantize(call, hidden, scratch.hidden_fp8, tokens, self._hidden_rows))
            hidden = hidden._replace(values=scratch.hidden_fp8)

        scales = weights.get("down_input_scale", scratch.activation_scales)
        quantized = Scaled(scratch.activations_fp8, scales, self._by_row(problem.intermediate_size))
        activations = quantized if self._up_quantizes else Scaled(scratch.activations)
        launches.append(self._multiply(call, self._up, hidden, activations))
        if "quantize_activations" in self._steps:
            source = quantized._replace(values=scratch.activations)
            launches.append(self._quantize(call, source, scratch.activations_fp8, routes, self._activation_rows))
            activations = quantized
        launches.append(self._multiply(call, self._down, activations, Scaled(scratch.results)))

        sizes = (problem.hidden_size, problem.top_k, problem.num_local_experts)
        route_weights = (batch.topk_weights, batch.topk_weights.element_size())
        combining = (scratch.results, *ids, *route_weights, out, first_expert, *sizes, pdl)
        launches.append(Launch(combine_routes, (tokens, ceil_div(problem.hidden_size, COMBINE_COLUMNS), 1), combining))
        return launches

    def carve(self, workspace: torch.Tensor, tokens: int) -> Scratch[Any]:
        """Flat views of the workspace, and None for the buffers that the precision never uses."""
        sizes = scratch_bytes(self._problem, tokens)
        used = [size for size in sizes if size]
        parts = iter(workspace[: sum(used)].split_with_sizes(used))
        pairs = zip(sizes, self._dtypes, strict=True)
        return Scratch._make([next(parts).view(dtype) if size else None for size, dtype in pairs])

    def _settle(self, step: Step, tiling: Tiling, weights: Weights) -> _Gemm:
        assert step.tiling is not None
        problem, sort, is_up = self._problem, step.sorted_rows, step.name == "gate_up"
        weight = weights[f"{step.name}_weight"]
        tiling = tiling._replace(tma=tiling.tma and weight.is_contiguous())  # TMA cannot read every view
        parts = 2 if is_up and problem.gated else 1
        operands = Operands(
            columns=weight.shape[1] // parts,
            depth=weight.shape[2],
            parts=parts,
            expert_stride=weight.stride(0),
            row_stride=weight.stride(1),
            depth_stride=weight.stride(2),
            scaling=self._scaling,
            raw_inputs=step.raw_inputs,
            tma_inputs=tiling.tma and sort and not is_up,  # only sorted rows lie next to each other
            # Alternating would break up the runs of a transposed matrix, and give TMA strides that do not rise.
            alternating=weight.stride(2) == 1 and not tiling.tma,
        )
        experts, act = problem.num_local_experts, problem.activation
        constants = (
            RouteOrder(problem.top_k, experts, triton.next_power_of_2(experts), sort),
            operands,
            step.tiling._replace(tma=tiling.tma),
            ActivationSpec(act.name, act.alpha, act.beta, act.limit or 0.0) if is_up else None,
            step.pdl,
        )
        return _Gemm(step.name, tiling, operands, constants)

    def _by_row(self, depth: int) -> tuple[int, int]:
        """The strides of the scales that we find ourselves."""
        group = input_group(self._problem, depth)
        return (ceil_div(depth, group), 1) if group else (0, 0)

    def _rows(self, depth: int, routes_per_row: int) -> Rows:
        slots = triton.next_power_of_2(max(routes_per_row, 1))
        blocks = min(triton.next_power_of_2(ceil_div(depth, FP8_BLOCK)), TILE_BLOCKS)
        experts = self._problem.num_local_experts
        return Rows(depth, self._scaling, routes_per_row, slots, experts, TILE_BLOCKS // blocks, blocks)

    def _quantize(self, call: _Call, source: Scaled, fp8: torch.Tensor, count: int, rows: Rows) -> Launch:
        args = (source.values, fp8, source.scales, *call.ids, call.scratch.row_ends, count, call.first_expert, rows)
        programs = min(ceil_div(count, rows.tile_rows), _QUANTIZE_PROGRAMS_PER_SM * self._sm_count)
        return Launch(quantize_rows, (programs, 1, 1), (*args, self._schedule.pdl))

    def _multiply(self, call: _Call, gemm: _Gemm, inputs: Scaled, outputs: Scaled) -> Launch:
        tiling, operands, weights = gemm.tiling, gemm.operands, call.weights
        values, weight = inputs.values, weights[f"{gemm.prefix}_weight"]
        if tiling.tma:
            weight = _weight_descriptor(weight, operands, tiling)
        if operands.tma_inputs:
            values = TensorDescriptor(
                values, [call.num_routes, operands.depth], [operands.depth, 1], [tiling.block_m, tiling.block_k]
            )
        args = (
            *(values, inputs.scales, *inputs.scale_strides),
            *(weight, weights.get(f"{gemm.prefix}_scale"), weights.get(f"{gemm.prefix}_bias")),
            *(outputs.values, outputs.scales, *call.ids, call.scratch.row_ends, call.scratch.row_routes),
            *(call.num_routes, call.first_expert, tiling.group_m, *gemm.constants),
        )
        return Launch(expert_gemm, (self._programs(gemm, call.num_routes), 1, 1), args, tiling.warps, tiling.stages)

    def _programs(self, gemm: _Gemm, routes: int) -> int:
        tiling, experts = gemm.tiling, self._problem.num_local_experts
        column_tiles = ceil_div(gemm.operands.columns, tiling.block_n)
        if not self._schedule.sort:
            return routes * column_tiles
        rows = ceil_div(routes * experts, self._problem.num_experts) if tiling.strided else routes
        programs = min(rows // tiling.block_m + experts, routes) * column_tiles  # an expert's last tile may be short
        return min(programs, tiling.persistent * self._sm_count) if tiling.persistent else programs


def _weight_descriptor(weight: torch.Tensor, operands: Operands, tiling: Tiling) -> Any:
    """Descriptors are encoded on the host and passed by value: they need no allocator, and a CUDA graph keeps them."""
    columns, depth, parts = operands[:3]
    # Each axis has a size, a stride and a tile's extent. The driver documents only strides that rise outwards.
    part_axis = [(parts, columns * depth, parts)] if parts > 1 else []
    axes = [
        (weight.shape[0], parts * columns * depth, 1),
        *part_axis,
        (columns, depth, tiling.block_n),
        (depth, 1, tiling.block_k),
    ]
    return TensorDescriptor(weight, *map(list, zip(*axes, strict=True)))
