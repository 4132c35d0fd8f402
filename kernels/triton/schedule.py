"""The choices that the kernels leave open. They change what is computed by no more than rounding."""

import itertools
from typing import NamedTuple

from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.problem import Problem

MAX_UNSORTED_ROUTES = 128  # without the sort, each program holds every expert id of the batch in registers
MAX_LOCAL_EXPERTS = 1024  # with it, each program holds every expert's row count
ACTIVATE_COLUMNS = FP8_BLOCK  # in a tile of the launch that follows an up GEMM with split-K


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
    scales_ahead: bool = False  # block FP8: tall tiles load their scales ahead, as short ones always do
    split_k: int = 1  # programs that share a tile's depth; a later launch adds their float32 sums
    subtiles: int = 1  # runs of columns that a tile is stored in, one after the other
    tma_store: bool = False
    flatten: bool = True  # False makes a persistent program finish each tile before it loads the next
    warp_specialize: bool = False  # some warps load, others multiply and others store


class Schedule(NamedTuple):
    up: Tiling
    down: Tiling
    sort: bool = True
    inline_quantize: bool = False  # FP8 GEMMs quantize their input as they load it, which saves launches
    pdl: bool = False  # programmatic dependent launch: each kernel is set up while the one before it runs
    late_wait: bool = False  # with PDL, a kernel finds its tile and fetches weights before it waits for the last
    device_has_pdl: bool = False  # then a GEMM's binary is the same with `pdl` on or off


class Step(NamedTuple):
    """One of a schedule's launches, as all that decides its binary for a given problem. Equal steps share a build."""

    name: str
    can_wait: bool  # for the kernel before it, as PDL needs
    sorted_rows: bool = False
    tiling: Tiling | None = None  # of a GEMM
    raw_inputs: bool = False  # the GEMM quantizes its inputs as it loads them
    splits: int = 1  # the partial sums that it adds for each value
    results_by_row: bool = False  # the sort notes each route's row, and the combine looks it up


def input_group(problem: Problem, depth: int) -> int:
    """How many of a GEMM's `depth` inputs share a scale found at run time; 0 where there is no such scale."""
    if problem.format.block_scaled:
        return FP8_BLOCK
    return depth if problem.per_channel else 0


def up_quantizes(problem: Problem, tiling: Tiling) -> bool:
    """Whether the up GEMM writes FP8 itself, which needs every value that shares a scale in one tile."""
    width = problem.intermediate_size
    columns = ACTIVATE_COLUMNS if tiling.split_k > 1 else tiling.block_n
    return problem.format.is_fp8 and columns >= min(input_group(problem, width), width)


def steps(problem: Problem, schedule: Schedule, quantized_hidden: bool = False) -> list[Step]:
    """In launch order. They never depend on the number of tokens or on the rank.

    With `quantized_hidden` the caller brings FP8 hidden states, so nothing here quantizes them.
    """
    up, down, pdl, sort = schedule.up, schedule.down, schedule.pdl, schedule.sort
    fp8 = problem.format.is_fp8
    inline = fp8 and schedule.inline_quantize
    raw_hidden = fp8 and not quantized_hidden
    raw_activations = fp8 and not up_quantizes(problem, up)
    gemms_can_wait = pdl or schedule.device_has_pdl
    result = []
    if sort:
        result.append(Step("sort", pdl, results_by_row=down.tma_store))
    if raw_hidden and not inline:
        result.append(Step("quantize_hidden", pdl))
    result.append(Step("gate_up", gemms_can_wait, sort, _as_compiled(up, sort), inline and raw_hidden))
    if up.split_k > 1:
        result.append(Step("activate", pdl, sort, splits=up.split_k))
    if raw_activations and not inline:
        result.append(Step("quantize_activations", pdl, sort))
    down_step = Step("down", gemms_can_wait, sort, _as_compiled(down, sort), inline and raw_activations)
    combine = Step("combine", pdl, splits=down.split_k, results_by_row=down.tma_store)
    return [*result, down_step, combine]


def late_waiters(schedule: Schedule, launch_order: list[Step]) -> set[str]:
    """The steps that read the ids or the sort's tables before they wait. Another launch must lie between."""
    if not (schedule.pdl and schedule.late_wait):
        return set()
    can_wait_late = ("gate_up", "activate", "down", "combine")
    pairs = itertools.pairwise(step.name for step in launch_order)
    return {name for previous, name in pairs if previous != "sort" and name in can_wait_late}


def _as_compiled(tiling: Tiling, sort: bool) -> Tiling:
    """Without what only sets the grid or an argument. Unless it is flattened, a persistent loop is a strided one."""
    strided = sort and (tiling.persistent > 0 or tiling.strided)
    flattened = sort and tiling.persistent > 0 and tiling.flatten
    return tiling._replace(group_m=1, persistent=int(flattened), strided=strided, flatten=True)
