"""Checkpoint weights as `cutlass_fused_moe` takes them: up rows before gate rows, padded, with swizzled scales."""

import torch

from moe_autotune.backends.flashinfer_cutlass.call import SCALE_TILE_COLUMNS, SCALE_TILE_ROWS
from moe_autotune.backends.flashinfer_cutlass.library import CutlassLibrary
from moe_autotune.backends.flashinfer_cutlass.padding import padded
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import round_up
from moe_autotune.kernels.weights import ExpertWeights, Projection, gemm_sizes

# The order of `quant_scales`, by their names among the packed tensors.
QUANT_SCALES = {
    Precision.FP8: ("fc1_dequant", "fc2_quant", "fc2_dequant", "input_scale"),
    Precision.FP8_BLOCK: ("fc1_blocks", "fc2_blocks"),
    Precision.NVFP4: ("fc1_quant", "fc1_blocks", "fc1_dequant", "fc2_quant", "fc2_blocks", "fc2_dequant"),
    Precision.MXFP4: ("fc1_blocks", "fc1_dequant", "fc2_blocks", "fc2_dequant"),
}
MIXED_SCALES = ("fc1_blocks", "fc2_blocks")  # MXFP4 with bf16 inputs
# The other packed tensors are named after the arguments that they are.
ARGUMENTS = (
    *("fc1_expert_weights", "fc2_expert_weights", "fc1_expert_biases", "fc2_expert_biases"),
    *("swiglu_alpha", "swiglu_beta", "swiglu_limit"),
)
# vLLM reports that the near-zero scales of dead experts give NaN in this kernel, and applies the same floor.
_SMALLEST_BLOCK_SCALE = 1e-10
_POINTER_ALIGNMENT = 16


@torch.inference_mode()
def pack_weights(
    problem: Problem, weights: ExpertWeights, *, consume: bool = False, interleaver: CutlassLibrary | None = None
) -> dict[str, torch.Tensor]:
    """The call's constant tensors. `consume` rearranges `weights` in place; `interleaver` is for MXFP4 on Hopper."""
    packed = {}
    sizes = gemm_sizes(padded(problem)).values()
    for gemm, projection, size, swap in zip(("fc1", "fc2"), weights, sizes, (problem.gated, False), strict=True):
        if interleaver:
            tensors = _pack_mixed_projection(interleaver, projection, *size, swap=swap, consume=consume)
        else:
            tensors = _pack_projection(problem.precision, projection, *size, swap=swap, consume=consume)
        if projection.bias is not None:
            bias = _arrange(projection.bias[..., None], size[0], 1, swap=swap, consume=consume)
            tensors["expert_biases"] = bias[..., 0]
        packed.update({f"{gemm}_{name}": tensor for name, tensor in tensors.items()})
    if problem.precision is Precision.FP8:
        packed["input_scale"] = weights.gate_up.tensors()["input_scale"]
    if problem.activation.has_constants:
        for name in ("alpha", "beta", "limit"):
            if (value := getattr(problem.activation, name)) is not None:
                packed[f"swiglu_{name}"] = _per_expert(weights.down, value)
    return packed


def swizzle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Bytes [e, rows, columns] in the tensor cores' order, zero-padded to whole tiles.

    Tiles of 128 by 4 follow one another along a row. Within one, row r starts at byte 16 * (r % 32) + 4 * (r // 32).
    """
    experts, rows, columns = scales.shape
    shape = (round_up(rows, SCALE_TILE_ROWS), round_up(columns, SCALE_TILE_COLUMNS))
    swizzled = scales.new_zeros((experts, *shape))
    for source, target in zip(scales, swizzled, strict=True):
        target[:rows, :columns] = source
        tiles = target.view(-1, 4, 32, shape[1] // SCALE_TILE_COLUMNS, SCALE_TILE_COLUMNS)
        target.view(-1).copy_(tiles.transpose(1, 3).flatten())
    return swizzled


def _pack_projection(
    precision: Precision, projection: Projection, rows: int, depth: int, *, swap: bool, consume: bool
) -> dict[str, torch.Tensor]:
    def arrange(tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        return _arrange(tensor, rows, columns, swap=swap, consume=consume)

    given, group = projection.tensors(), precision.facts.scale_group
    weight = arrange(projection.weight, rows, depth // 2 if group else depth)
    packed = {"expert_weights": weight.view(torch.int64) if group else weight}
    if group:
        scales = arrange(given["scale"].view(torch.uint8), rows, depth // group)
        packed["blocks"] = swizzle_scales(scales).view(torch.int32)
    if precision is Precision.FP8_BLOCK:
        blocks = arrange(given["scale"], rows // FP8_BLOCK, depth // FP8_BLOCK)
        packed["blocks"] = blocks.clamp(min=_SMALLEST_BLOCK_SCALE)
    elif precision is Precision.MXFP4:
        packed["dequant"] = _per_expert(projection, 1.0)
    elif projection.input_scale is not None:
        packed["quant"] = 1 / projection.input_scale
        packed["dequant"] = (given.get("global_scale", given["scale"]) * projection.input_scale).contiguous()
    return packed


def _pack_mixed_projection(
    interleaver: CutlassLibrary, projection: Projection, rows: int, depth: int, *, swap: bool, consume: bool
) -> dict[str, torch.Tensor]:
    weight = _arrange(projection.weight, rows, depth // 2, swap=swap, consume=consume)
    if weight is projection.weight and not consume:
        weight = weight.clone()
    for matrix in weight.split(1):  # one at a time, so that the layer is never held twice
        matrix.copy_(interleaver.interleave_weights(matrix))
    groups = depth // Precision.MXFP4.facts.scale_group
    scales = _arrange(projection.tensors()["scale"], rows, groups, swap=swap, consume=consume)
    return {"expert_weights": weight, "blocks": interleaver.interleave_scales(scales)}


def _arrange(tensor: torch.Tensor, rows: int, columns: int, *, swap: bool, consume: bool) -> torch.Tensor:
    """[e, r, c] as a contiguous [e, rows, columns], with `swap` its halves exchanged and each padded on its own."""
    usable = tensor.is_contiguous() and tensor.data_ptr() % _POINTER_ALIGNMENT == 0
    if usable and tensor.shape[1:] == (rows, columns) and (consume or not swap):
        for matrix in tensor if swap else ():
            gate, up = matrix.chunk(2)
            saved = gate.clone()
            gate.copy_(up)
            up.copy_(saved)
        return tensor
    arranged = tensor.new_zeros((len(tensor), rows, columns))
    parts = 2 if swap else 1
    for source, target in zip(reversed(tensor.chunk(parts, 1)), arranged.chunk(parts, 1), strict=True):
        target[:, : source.shape[1], : source.shape[2]] = source
    return arranged


def _per_expert(projection: Projection, value: float) -> torch.Tensor:
    return projection.weight.new_full((len(projection.weight),), value, dtype=torch.float32)
