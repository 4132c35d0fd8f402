"""The layer as a list of launches: sort, up GEMM, down GEMM and combine, with quantization between as needed."""

from typing import Any

import torch

import triton
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.triton.call import Call, Launch, Scaled, Weights, activation_of, route_order, scaling_of
from moe_autotune.kernels.triton.combine import COMBINE_COLUMNS, combine_registers, combine_routes
from moe_autotune.kernels.triton.epilogue import Output
from moe_autotune.kernels.triton.gemm import expert_gemm
from moe_autotune.kernels.triton.gemm_launch import GemmLaunch
from moe_autotune.kernels.triton.given_scales import scale_strides
from moe_autotune.kernels.triton.partial_sums import ACTIVATE_ROWS, activate_partial_sums
from moe_autotune.kernels.triton.quantize import TILE_BLOCKS, Rows, quantize_rows
from moe_autotune.kernels.triton.routing import SORT_WARPS, sort_routes
from moe_autotune.kernels.triton.schedule import (
    ACTIVATE_COLUMNS,
    Schedule,
    input_group,
    late_waiters,
    steps,
    up_quantizes,
)
from moe_autotune.kernels.triton.scratch import Scratch, scratch_bytes
from moe_autotune.kernels.weights import Batch, QuantizedBatch, hidden_dtype

KERNELS = (sort_routes, quantize_rows, expert_gemm, activate_partial_sums, combine_routes)
_QUANTIZE_PROGRAMS_PER_SM = 16


class Sequencer:
    """Lists the launches of one schedule. What does not vary between calls is settled once, here."""

    def __init__(
        self, problem: Problem, schedule: Schedule, weights: Weights, sm_count: int, quantized_hidden: bool = False
    ) -> None:
        self._problem, self._schedule, self._sm_count = problem, schedule, max(sm_count, 1)
        self._steps = {step.name: step for step in steps(problem, schedule, quantized_hidden)}
        self._up = GemmLaunch(problem, self._steps["gate_up"], schedule.up, weights, self._sm_count)
        self._down = GemmLaunch(problem, self._steps["down"], schedule.down, weights, self._sm_count)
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
        call = self._call(weights, batch, workspace, out.shape[0], first_expert)
        launches = [self._sort(call)] if "sort" in self._steps else []
        hidden = self._hidden(call, batch)
        if "quantize_hidden" in self._steps:
            fp8 = call.scratch.hidden_fp8
            launches.append(self._quantize(call, hidden, fp8, call.tokens, self._hidden_rows))
            hidden = hidden._replace(values=fp8)
        up_launches, activations = self._up_launches(call, hidden)
        return [*launches, *up_launches, *self._down_launches(call, activations, out)]

    def carve(self, workspace: torch.Tensor, tokens: int) -> Scratch[Any]:
        """Flat views of the workspace, and None for the buffers that the precision never uses."""
        sizes = scratch_bytes(self._problem, tokens)
        used = [size for size in sizes if size]
        parts = iter(workspace[: sum(used)].split_with_sizes(used))
        pairs = zip(sizes, self._dtypes, strict=True)
        return Scratch._make([next(parts).view(dtype) if size else None for size, dtype in pairs])

    def _call(
        self, weights: Weights, batch: Batch | QuantizedBatch, workspace: torch.Tensor, tokens: int, first_expert: int
    ) -> Call:
        scratch = self.carve(workspace, tokens)
        row_routes, route_rows = scratch.row_routes, None
        if self._schedule.down.tma_store:
            # The up GEMM is then the last to read the rows' routes, so they can lie where the results will.
            row_routes, route_rows = scratch.results.view(torch.int32), scratch.row_routes
        return Call(
            weights=weights,
            ids=(batch.topk_ids, batch.topk_ids.element_size() // 4),
            route_weights=(batch.topk_weights, batch.topk_weights.element_size()),
            scratch=scratch,
            row_routes=row_routes,
            route_rows=route_rows,
            tokens=tokens,
            num_routes=tokens * self._problem.top_k,
            first_expert=first_expert,
            pdl=self._schedule.pdl,
            late_waiters=late_waiters(self._schedule, list(self._steps.values())),
        )

    def _hidden(self, call: Call, batch: Batch | QuantizedBatch) -> Scaled:
        if isinstance(batch, QuantizedBatch):
            strides = scale_strides(self._problem, batch.hidden_scale, call.tokens)
            return Scaled(batch.hidden, batch.hidden_scale, strides)
        scales = call.weights.get("gate_up_input_scale", call.scratch.hidden_scales)
        return Scaled(batch.hidden, scales, self._by_row(self._problem.hidden_size))

    def _up_launches(self, call: Call, hidden: Scaled) -> tuple[list[Launch], Scaled]:
        """From the up GEMM to the down GEMM's input, which is also returned."""
        problem, scratch = self._problem, call.scratch
        scales = call.weights.get("down_input_scale", scratch.activation_scales)
        strides = self._by_row(problem.intermediate_size)
        if self._schedule.down.scales_ahead:  # a step's scales then lie side by side, for one wide load
            strides = (1, call.num_routes)
        quantized = Scaled(scratch.activations_fp8, scales, strides)
        activations = quantized if up_quantizes(problem, self._schedule.up) else Scaled(scratch.activations)
        if "activate" in self._steps:
            sums = self._partial_sums(call, self._schedule.up.split_k * problem.up_size)
            launches = [self._up.launch(call, hidden, Scaled(sums)), self._activate(call, sums, activations)]
        else:
            launches = [self._up.launch(call, hidden, activations)]
        if "quantize_activations" in self._steps:
            source = quantized._replace(values=scratch.activations)
            launches.append(self._quantize(call, source, quantized.values, call.num_routes, self._activation_rows))
            activations = quantized
        return launches, activations

    def _down_launches(self, call: Call, activations: Scaled, out: torch.Tensor) -> list[Launch]:
        hidden_size, splits = self._problem.hidden_size, self._schedule.down.split_k
        results = self._partial_sums(call, splits * hidden_size) if splits > 1 else call.scratch.results
        return [self._down.launch(call, activations, Scaled(results)), self._combine(call, results, out)]

    def _partial_sums(self, call: Call, sums_per_route: int) -> torch.Tensor:
        sums = call.scratch.results.view(torch.float32)
        if len(sums) < call.num_routes * sums_per_route:
            raise ValueError(f"The partial sums of {call.tokens:,} tokens do not fit. Use a tactic without split-K.")
        return sums

    def _sort(self, call: Call) -> Launch:
        tables = call.scratch.row_ends, call.row_routes, call.route_rows
        args = *call.ids, *tables, call.num_routes, call.first_expert, self._schedule.pdl
        return Launch(sort_routes, (self._problem.num_local_experts, 1, 1), args, SORT_WARPS)

    def _quantize(self, call: Call, source: Scaled, fp8: torch.Tensor, count: int, rows: Rows) -> Launch:
        args = (
            *(source.values, fp8, source.scales, *source.scale_strides),
            *(*call.ids, call.scratch.row_ends, count, call.first_expert),
            *(rows, self._schedule.pdl),
        )
        programs = min(ceil_div(count, rows.tile_rows), _QUANTIZE_PROGRAMS_PER_SM * self._sm_count)
        return Launch(quantize_rows, (programs, 1, 1), args)

    def _activate(self, call: Call, sums: torch.Tensor, outputs: Scaled) -> Launch:
        problem, step = self._problem, self._steps["activate"]
        width = problem.intermediate_size
        output = Output(width, scaling_of(problem), ACTIVATE_COLUMNS)
        args = (
            *(sums, outputs.values, outputs.scales, *outputs.scale_strides),
            *(*call.ids, call.scratch.row_ends, call.num_routes, call.first_expert, call.when_to_wait(step)),
            *(route_order(problem, step), step.splits, problem.up_size // width),
            *(output, activation_of(problem)),
        )
        grid = ceil_div(call.num_routes, ACTIVATE_ROWS), ceil_div(width, ACTIVATE_COLUMNS), 1
        return Launch(activate_partial_sums, grid, args)

    def _combine(self, call: Call, results: torch.Tensor, out: torch.Tensor) -> Launch:
        problem, step = self._problem, self._steps["combine"]
        args = (
            *(
                results,
                call.route_rows,
                *call.ids,
                *call.route_weights,
                out,
                call.first_expert,
                call.when_to_wait(step),
            ),
            *(problem.hidden_size, step.splits, route_order(problem, step)),
        )
        grid = call.tokens, ceil_div(problem.hidden_size, COMBINE_COLUMNS), 1
        return Launch(combine_routes, grid, args, registers=combine_registers(problem.top_k, step.splits))

    def _by_row(self, depth: int) -> tuple[int, int]:
        """The usual strides of the scales that we find ourselves."""
        group = input_group(self._problem, depth)
        return (ceil_div(depth, group), 1) if group else (0, 0)

    def _rows(self, depth: int, routes_per_row: int) -> Rows:
        slots = triton.next_power_of_2(max(routes_per_row, 1))
        blocks = min(triton.next_power_of_2(ceil_div(depth, FP8_BLOCK)), TILE_BLOCKS)
        experts = self._problem.num_local_experts
        return Rows(depth, scaling_of(self._problem), routes_per_row, slots, experts, TILE_BLOCKS // blocks, blocks)
