"""FP8 blocks that TP cuts. An engine's loader wants the whole checkpoint for these, and we hold one shard."""

from typing import Any

from moe_autotune.core.formats.fp8_block.codec import refined_scales
from moe_autotune.kernels.weights import ExpertWeights

Block = tuple[int, int]  # rows, and depth


def finer_blocks(layer: Any) -> tuple[Block, Block]:
    """Those that the engine chose for each GEMM. Ask before it rearranges the weights."""
    return _block(layer.w13_weight, layer.w13_weight_scale_inv), _block(layer.w2_weight, layer.w2_weight_scale_inv)


def load_split(layer: Any, weights: ExpertWeights) -> None:
    for prefix, projection, block in zip(("w13", "w2"), weights, finer_blocks(layer), strict=True):
        assert projection.scale is not None
        _, rows, depth = projection.weight.shape
        getattr(layer, f"{prefix}_weight").data.copy_(projection.weight)
        getattr(layer, f"{prefix}_weight_scale_inv").data.copy_(refined_scales(projection.scale, block, rows, depth))


def _block(weight: Any, scale: Any) -> Block:
    return weight.shape[1] // scale.shape[1], weight.shape[2] // scale.shape[2]
