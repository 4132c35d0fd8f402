"""The scratch memory of `cutlass_fused_moe` and of FlashInfer's profiler, buffer by buffer.

The buffers are those of `getWorkspaceDeviceBufferSizes` and `getProfilerWorkspaces` in FlashInfer 0.7.6.post1's
cutlass_fused_moe_kernels.cuh. Sizes are taken as given: pass a problem that is already padded.
"""

import struct
from collections.abc import Iterable
from typing import Literal

from moe_autotune.backends.flashinfer_cutlass.call import has_mixed_input
from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div, round_up

EXACT_VERSION = "0.7.6.post1"
EXACT_ARCHS = (90, 100)
ALIGNMENT = 128

# CUTLASS keeps this many 128-byte tensor maps per SM for the neediest kernel that FlashInfer compiles.
_HOPPER_TENSOR_MAPS = 4
_MIXED_INPUT_TENSOR_MAPS = 3
_BLACKWELL_TENSOR_MAPS = {Precision.NVFP4: 84, Precision.MXFP4: 88}
_BLACKWELL_DENSE_TENSOR_MAPS = 67
_PROFILER_ROUTINGS = 16
_ROUTING_BLOCKS = (32, 64, 128, 256, 512)  # tokens per block; else 1024
_SPARE_WORK_TILES = 8192  # which mark where each SM's work ends


def call_bytes(problem: Problem, device: Device, tokens: int) -> int:
    """One call's workspace, as `cutlass_fused_moe_workspace_size` gives it in a fresh process."""
    experts, rows = problem.num_local_experts, tokens * problem.top_k
    hidden, intermediate, up = problem.hidden_size, problem.intermediate_size, problem.up_size
    row_maps, offsets, scale_pointers = [4 * rows] * 3, 8 * (experts + 1), [8 * experts] * 2
    shared = _total([*row_maps, offsets, *scale_pointers]) + _routing_bytes(experts, tokens)
    if problem.format.block_scaled:
        depth = max(hidden, intermediate)
        scales = 4 * ceil_div(depth, FP8_BLOCK) * ((rows + 31 * experts) // 32 * 32)
        inputs = max(2 * rows * hidden, _input_bytes(rows * depth, 16))
        return shared + _total([inputs, 2 * rows * up, offsets, round_up(rows, 4) * depth + scales])
    is_mixed = has_mixed_input(problem.precision, device)
    bits = 16 if is_mixed else problem.format.input_bits
    activated = _input_bytes(rows * intermediate, bits)
    permuted = max(2 * rows * hidden, _input_bytes(rows * hidden, bits))
    if problem.gated or bits < 16:
        buffers = [max(permuted, activated), 2 * rows * max(hidden, up)]
    else:  # the activation is applied in place
        buffers = [permuted, activated]
    if is_mixed:
        # The first is for AWQ's smoothed inputs. It is never used here, but the binding demands it.
        buffers += [4 * rows * max(hidden, intermediate), _schedule_bytes(problem, rows)]
    else:
        router_weights = 0 if problem.deterministic else 4 * rows
        buffers += [router_weights, _input_scale_bytes(problem, tokens)]
    return shared + _total(buffers) + 2 * _descriptor_bytes(experts) + _cutlass_bytes(problem, device)


def largest_call_bytes(problem: Problem, device: Device, tokens: int) -> int:
    """The most that a call of up to `tokens` needs. In a tiny layer, one more token can need slightly less."""
    last_in_each_block = (size // problem.num_local_experts * size for size in _ROUTING_BLOCKS)
    return max(call_bytes(problem, device, count) for count in (tokens, *last_in_each_block) if count <= tokens)


def profiler_bytes(problem: Problem, device: Device, tokens: int, gemm: Literal[1, 2]) -> int:
    """What FlashInfer's own tuner allocates to time one GEMM in one bucket."""
    if problem.format.block_scaled:
        return 0
    is_mixed = has_mixed_input(problem.precision, device)
    bits = 16 if is_mixed else problem.format.input_bits
    experts, rows = problem.num_local_experts, tokens * problem.top_k
    hidden, intermediate, up = problem.hidden_size, problem.intermediate_size, problem.up_size
    buffers = [_PROFILER_ROUTINGS * size for size in (8 * (experts + 1), 4 * rows, 4 * rows, 4 * rows)]
    buffers += [4 * rows, 4 * rows, 8 * experts, _input_bytes(rows * intermediate, bits)]
    buffers += [_input_bytes(rows * hidden, bits), 2 * rows * up] if gemm == 1 else [2 * hidden, 2 * rows * hidden]
    if problem.has_bias:
        buffers.append(experts * (up if gemm == 1 else hidden) * bits // 8)
    group = problem.format.scale_group
    shapes = ((up, hidden), (hidden, intermediate))
    if is_mixed:
        buffers += [_input_bytes(experts * n * k, 16) // group for n, k in shapes]
        buffers += [4 * experts, _schedule_bytes(problem, rows)]
    elif problem.precision.quantized:
        buffers += [4 * experts, 4 * experts, 4]
    if group and not is_mixed:
        buffers += [4, _input_scale_bytes(problem, tokens)]
        buffers += [experts * round_up(n, 128) * round_up(k, 4 * group) // group for n, k in shapes]
    # One set per routing, fused or not, with swapped operands or not; and one to spare.
    descriptors = (4 * _PROFILER_ROUTINGS + 1) * _descriptor_bytes(experts)
    return _total(buffers) + _routing_bytes(experts, tokens) + descriptors + _cutlass_bytes(problem, device)


def _total(buffers: Iterable[int]) -> int:
    return sum(round_up(size, ALIGNMENT) for size in buffers)


def _input_bytes(values: int, bits: int) -> int:
    """FlashInfer multiplies by a float32, so a count above 2**24 loses its last digits."""
    (rounded,) = struct.unpack("f", struct.pack("f", values))
    return int(rounded) * bits // 8


def _routing_bytes(experts: int, tokens: int) -> int:
    block = next((size for size in _ROUTING_BLOCKS if experts * ceil_div(tokens, size) <= size), 1024)
    counts = 4 * experts * ceil_div(tokens, block)
    return _total([4 * experts * tokens, counts, counts])


def _input_scale_bytes(problem: Problem, tokens: int) -> int:
    if not (group := problem.format.scale_group):
        return 0
    experts = problem.num_local_experts
    rows = round_up(tokens * min(problem.top_k, experts) + 127 * experts, 128)  # each expert starts a new tile
    return rows * round_up(max(problem.hidden_size, problem.intermediate_size), 4 * group) // group


def _schedule_bytes(problem: Problem, rows: int) -> int:
    """The list of tiles that a mixed-input GEMM works through, and its tensor maps."""
    experts = problem.num_local_experts
    columns = max(problem.hidden_size, problem.up_size)
    busy_experts = min(rows, experts)

    def most_tiles(tile_columns: int, tile_rows: int, cluster: int) -> int:
        across = round_up(ceil_div(columns, tile_columns), cluster)
        down = busy_experts + (rows - busy_experts) // (tile_rows * cluster)
        return across * down * cluster

    tiles = max(most_tiles(64, 16, cluster=2), most_tiles(128, 8, cluster=1))
    return _total([8 * (tiles + _SPARE_WORK_TILES), 128 * (1 + experts)])


def _descriptor_bytes(experts: int) -> int:
    return _total([*(size * experts for size in (*[8] * 16, 20, 20, 24, 16, 12)), 4])


def _cutlass_bytes(problem: Problem, device: Device) -> int:
    if has_mixed_input(problem.precision, device):
        return 128 * device.sm_count * _MIXED_INPUT_TENSOR_MAPS
    blackwell = _BLACKWELL_TENSOR_MAPS.get(problem.precision, _BLACKWELL_DENSE_TENSOR_MAPS)
    return 128 * device.sm_count * (_HOPPER_TENSOR_MAPS if device.family is Family.HOPPER else blackwell)
