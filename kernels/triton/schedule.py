"""The choices that the kernels leave open. None of them changes what is computed, only how."""

from typing import NamedTuple

from moe_autotune.problem import FP8_BLOCK, Precision, Problem

MAX_UNSORTED_ROUTES = 128  # without the sort, each program holds every expert id of the batch in registers
MAX_LOCAL_EXPERTS = 1024  # with it, each program holds every expert's row count


class Tiling(NamedTuple):
    """How one GEMM is cut into tiles, and how they are loaded and dealt out."""

    block_m: int  # routes
    block_n: int  # output columns; a gated GEMM reads twice as many weight rows
    block_k: int
    warps: int
    stages: int
    group_m: int = 1  # how many row tiles take turns on a tile of weights while it is in L2
    swap_ab: bool = False  # weights as the left operand, so that few routes still fill a 64-row instruction
    tma: bool = False
    persistent: int = 0  # programs per SM, each loading its next tile while it stores this one; 0 for one per tile
    strided: bool = False  # launch for this EP rank's fair share of tiles and loop over any more, not for the most
    fast_accumulate: bool = True  # False moves FP8 partial sums out of the tensor cores after each K tile


class Schedule(NamedTuple):
    up: Tiling
    down: Tiling
    sort: bool = True
    inline_quantize: bool = False  # FP8 GEMMs quantize their input as they load it, which saves launches
    pdl: bool = False  # programmatic dependent launch: each kernel is set up while the one before it runs


def input_group(problem: Problem, depth: int) -> int:
    """How many of a GEMM's `depth` inputs share a scale found at run time; 0 where there is no such scale."""
    if problem.precision is Precision.FP8_BLOCK:
        return FP8_BLOCK
    return depth if problem.per_channel else 0


def up_quantizes(problem: Problem, tiling: Tiling) -> bool:
    """Whether the up GEMM writes FP8 itself, which needs every value that shares a scale in one tile."""
    width = problem.intermediate_size
    return problem.precision.quantized and tiling.block_n >= min(input_group(problem, width), width)
