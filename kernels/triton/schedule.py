"""The choices that the kernels leave open. None of them changes what is computed, only how."""

from typing import NamedTuple

from moe_autotune.formats.fp8_block import FP8_BLOCK
from moe_autotune.problem import Problem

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


class Step(NamedTuple):
    """One launch, as all that decides its binary for a given problem. Equal steps share a build."""

    name: str
    pdl: bool
    sorted_rows: bool = False
    tiling: Tiling | None = None  # of a GEMM
    raw_inputs: bool = False  # the GEMM quantizes its inputs as it loads them


def input_group(problem: Problem, depth: int) -> int:
    """How many of a GEMM's `depth` inputs share a scale found at run time; 0 where there is no such scale."""
    if problem.format.block_scaled:
        return FP8_BLOCK
    return depth if problem.per_channel else 0


def up_quantizes(problem: Problem, tiling: Tiling) -> bool:
    """Whether the up GEMM writes FP8 itself, which needs every value that shares a scale in one tile."""
    width = problem.intermediate_size
    return problem.format.is_fp8 and tiling.block_n >= min(input_group(problem, width), width)


def steps(problem: Problem, schedule: Schedule, quantized_hidden: bool = False) -> list[Step]:
    """In launch order. They never depend on the number of tokens or on the rank.

    With `quantized_hidden` the caller brings FP8 hidden states, so nothing here quantizes them.
    """
    pdl, sort = schedule.pdl, schedule.sort
    fp8 = problem.format.is_fp8
    inline = fp8 and schedule.inline_quantize
    raw_hidden = fp8 and not quantized_hidden
    raw_activations = fp8 and not up_quantizes(problem, schedule.up)
    result = []
    if sort:
        result.append(Step("sort", pdl))
    if raw_hidden and not inline:
        result.append(Step("quantize_hidden", pdl))
    result.append(Step("gate_up", pdl, sort, _as_compiled(schedule.up, sort), inline and raw_hidden))
    if raw_activations and not inline:
        result.append(Step("quantize_activations", pdl, sort))
    result.append(Step("down", pdl, sort, _as_compiled(schedule.down, sort), inline and raw_activations))
    result.append(Step("combine", pdl))
    return result


def _as_compiled(tiling: Tiling, sort: bool) -> Tiling:
    """Without what only sets the grid or an argument."""
    persistent = sort and tiling.persistent > 0
    strided = sort and (persistent or tiling.strided)
    return tiling._replace(group_m=1, persistent=int(persistent), strided=strided)
