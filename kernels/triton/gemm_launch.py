"""The grid, arguments and TMA descriptors of one GEMM's launch."""

from typing import Any

import torch

from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.kernels.triton.call import Call, Launch, Scaled, Weights, activation_of, route_order, scaling_of
from moe_autotune.kernels.triton.epilogue import Output
from moe_autotune.kernels.triton.gemm import expert_gemm
from moe_autotune.kernels.triton.matmul import Operands
from moe_autotune.kernels.triton.schedule import Step, Tiling
from triton.tools.tensor_descriptor import TensorDescriptor


class GemmLaunch:
    """What does not vary between calls is settled once, here."""

    def __init__(self, problem: Problem, step: Step, tiling: Tiling, weights: Weights, sm_count: int) -> None:
        assert step.tiling is not None
        self._problem, self._step, self._sm_count = problem, step, sm_count
        weight = weights[f"{step.name}_weight"]
        tma = tiling.tma and weight.is_contiguous()  # TMA cannot read every view
        self._tiling = tiling._replace(tma=tma)
        self._operands = operands = _operands(problem, step, weight, tma)
        self._column_tiles = ceil_div(operands.columns, tiling.block_n)
        activates = operands.is_up and tiling.split_k == 1
        self._constants = (
            route_order(problem, step),
            operands,
            step.tiling._replace(tma=tma),
            Output(operands.columns, operands.scaling, tiling.block_n, tiling.subtiles),
            activation_of(problem) if activates else None,
        )

    def launch(self, call: Call, inputs: Scaled, outputs: Scaled) -> Launch:
        tiling, step = self._tiling, self._step
        values: Any = inputs.values
        if self._operands.tma_inputs:
            values = self._rows_descriptor(call, values, self._operands.depth, tiling.block_k)
        output_descriptor = None
        if tiling.tma_store:
            width = tiling.block_n // tiling.subtiles
            output_descriptor = self._rows_descriptor(call, outputs.values, self._operands.columns, width)
        stores_by_row = tiling.tma_store and not self._operands.is_up
        args = (
            *(values, inputs.scales, *inputs.scale_strides),
            *self._weight_args(call.weights),
            *(outputs.values, output_descriptor, outputs.scales, *outputs.scale_strides),
            *call.ids,
            *(call.scratch.row_ends, None if stores_by_row else call.row_routes),
            *(call.num_routes, call.first_expert, tiling.group_m, call.when_to_wait(step)),
            *self._constants,
        )
        grid = self._programs(call.num_routes), tiling.split_k, 1
        return Launch(expert_gemm, grid, args, tiling.warps, tiling.stages)

    def _weight_args(self, weights: Weights) -> tuple[Any, ...]:
        prefix = self._step.name
        weight = weights[f"{prefix}_weight"]
        loaded = self._weight_descriptor(weight) if self._tiling.tma else weight
        prefetched = weight if self._step.can_wait else None
        return loaded, weights.get(f"{prefix}_scale"), weights.get(f"{prefix}_bias"), prefetched

    def _programs(self, routes: int) -> int:
        tiling, experts = self._tiling, self._problem.num_local_experts
        if not self._step.sorted_rows:
            return routes * self._column_tiles
        rows = ceil_div(routes * experts, self._problem.num_experts) if tiling.strided else routes
        row_tiles = min(rows // tiling.block_m + experts, routes)  # an expert's last tile may be short
        programs = row_tiles * self._column_tiles
        return min(programs, tiling.persistent * self._sm_count) if tiling.persistent else programs

    def _rows_descriptor(self, call: Call, buffer: torch.Tensor, width: int, tile_width: int) -> Any:
        return TensorDescriptor(buffer, [call.num_routes, width], [width, 1], [self._tiling.block_m, tile_width])

    def _weight_descriptor(self, weight: torch.Tensor) -> Any:
        """Descriptors are encoded on the host and passed by value: they need no allocator, and a graph keeps them."""
        columns, depth, parts = self._operands.columns, self._operands.depth, self._operands.parts
        # Each axis has a size, a stride and a tile's extent. The driver documents only strides that rise outwards.
        part_axis = [(parts, columns * depth, parts)] if parts > 1 else []
        axes = [
            (weight.shape[0], parts * columns * depth, 1),
            *part_axis,
            (columns, depth, self._tiling.block_n),
            (depth, 1, self._tiling.block_k),
        ]
        return TensorDescriptor(weight, *map(list, zip(*axes, strict=True)))


def _operands(problem: Problem, step: Step, weight: torch.Tensor, tma: bool) -> Operands:
    is_up = step.name == "gate_up"
    parts = 2 if is_up and problem.gated else 1
    return Operands(
        is_up=is_up,
        columns=weight.shape[1] // parts,
        depth=weight.shape[2],
        parts=parts,
        expert_stride=weight.stride(0),
        row_stride=weight.stride(1),
        depth_stride=weight.stride(2),
        scaling=scaling_of(problem),
        raw_inputs=step.raw_inputs,
        tma_inputs=tma and step.sorted_rows and not is_up,  # only sorted rows lie next to each other
        # Alternating would break up the runs of a transposed matrix, and give TMA strides that do not rise.
        alternating=weight.stride(2) == 1 and not tma,
    )
