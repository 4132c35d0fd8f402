"""What vLLM's loading adds to a checkpoint's weights, as its line "Model loading took" counts them."""

from collections import Counter
from dataclasses import replace

from moe_autotune.core.device import Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.units import MIB, round_up
from moe_autotune.engines.vllm.buffers import early_buffer_bytes, early_workspace_bytes
from moe_autotune.engines.vllm.deployment import VllmRank
from moe_autotune.engines.vllm.step import has_own_sparse_attention
from moe_autotune.server.allocator import SEGMENT_BYTES
from moe_autotune.server.body import Attention, Matrix
from moe_autotune.server.weights import PipelineStage, is_converted, shards_of

_SWIZZLED_ROWS, _SWIZZLED_COLUMNS = 256, 128  # to which OpenAI's kernel pads a matrix's scales on Hopper
_UNSPLIT_BYTES = 20 * MIB  # while it loads, vLLM keeps the allocator from splitting larger segments
_PICKED_TOKENS = 2048  # for each query; the most that any sparse attention reads


def loaded_stage(rank: VllmRank) -> PipelineStage:
    stage = rank.stage
    layers = Counter(stage.layers).items()
    copy_bytes = sum(_more_matrix_bytes(rank, matrix) * times for layer, times in layers for matrix in layer.matrices)
    quantized_layers = sum(layer.has_experts and not layer.has_wide_experts for layer in stage.layers)
    early_bytes = early_buffer_bytes(rank) + early_workspace_bytes(rank)
    return replace(
        stage,
        expert_bytes=stage.expert_bytes + quantized_layers * _more_expert_bytes(rank),
        other_bytes=stage.other_bytes + copy_bytes + _picked_bytes(rank) + early_bytes,
    )


def _picked_bytes(rank: VllmRank) -> int:
    """The tokens that an indexer picks. In the dense layer's sparse form, each indexer also has a list of its own."""
    caches = (cache for layer in rank.stage.layers for cache in layer.caches if isinstance(cache, Attention))
    indexers = sum(cache.has_top_k and cache.index_bytes > 0 and not cache.compression for cache in caches)
    has_own_lists = rank.deployment.release.rules >= (0, 29) and not has_own_sparse_attention(rank)
    lists = min(indexers, 1) + has_own_lists * indexers
    return lists * 4 * _PICKED_TOKENS * rank.limits.batch_tokens


def _more_matrix_bytes(rank: VllmRank, matrix: Matrix) -> int:
    """Decoding multiplies by latent attention's up-projection in 16 bits, so a quantized one gets a copy."""
    plain_bytes = matrix.outputs * matrix.inputs * rank.model.dtype_bytes // shards_of(matrix, rank.deployment)
    if not (matrix.storage or is_converted(matrix, rank.model)):
        return _rounding_bytes(plain_bytes)
    return plain_bytes if matrix.name == "kv_b_proj" else 0


def _more_expert_bytes(rank: VllmRank) -> int:
    """Of one layer's experts, where the kernel lays their scales out anew."""
    if rank.kernel is None:
        return 0
    name, shard = rank.kernel.name, rank.kernel.padded
    if name == "deep_gemm" and shard.format.block_scaled and rank.device.has_fp4:  # a byte for each row of a block
        return shard.num_local_experts * shard.expert_parameters // FP8_BLOCK
    if shard.precision is not Precision.MXFP4:
        return 0
    is_swizzled = name == "triton" and rank.device.family is Family.HOPPER
    experts, group = shard.num_local_experts, shard.format.scale_group
    more_bytes = 0
    for rows, columns in (shard.up_size, shard.hidden_size), (shard.hidden_size, shard.intermediate_size):
        values = experts * rows * columns
        padded = experts * round_up(rows, _SWIZZLED_ROWS) * round_up(columns, _SWIZZLED_COLUMNS)
        scale_bytes = (padded if is_swizzled else values) // group
        more_bytes += scale_bytes - values // group + _rounding_bytes(scale_bytes) + _rounding_bytes(values // 2)
        more_bytes += 2 * experts * rows if shard.has_bias else 0  # they become float32
    return more_bytes


def _rounding_bytes(size_bytes: int) -> int:
    return -size_bytes % SEGMENT_BYTES if size_bytes > _UNSPLIT_BYTES else 0
