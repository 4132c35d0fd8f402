"""The buffers that one call carves from the workspace."""

from typing import Generic, NamedTuple, TypeVar

from moe_autotune.core.problem import Problem
from moe_autotune.core.units import MIB, ceil_div, round_up
from moe_autotune.kernels.triton.schedule import input_group

_ALIGNMENT_BYTES = 256
SPLITS = (1, 2, 4)
_LEAST_SPLIT_DEPTH = 128
# Split-K is for batches too small to fill the GPU. These limits keep its sums from adding to a large batch's workspace.
_MOST_SPLIT_ROUTES = 128
_MOST_PARTIAL_BYTES = 4 * MIB

T = TypeVar("T")


class Scratch(NamedTuple, Generic[T]):
    """One value per buffer, for T tokens, R = T x top-k routes and e local experts. No two buffers overlap."""

    row_ends: T  # int32 [e], where each expert's rows end
    row_routes: T  # int32 [R], the route of each row; or the row of each route, where results lie by row
    hidden_fp8: T  # [T, H]
    hidden_scales: T  # float32 [T, groups]
    activations: T  # [R, I] by row
    activations_fp8: T  # [R, I] by row
    activation_scales: T  # float32 [R, groups]
    results: T  # [R, H]. Split-K keeps its float32 sums here, and until the down GEMM it is free for other uses.


def scratch_bytes(problem: Problem, tokens: int) -> Scratch[int]:
    """Each buffer's size, the same for every schedule; 0 for those that the precision never uses."""
    routes, hidden, width = tokens * problem.top_k, problem.hidden_size, problem.intermediate_size
    fp8 = problem.format.is_fp8
    hidden_group, group = input_group(problem, hidden), input_group(problem, width)
    sizes = Scratch(
        row_ends=4 * problem.num_local_experts,
        row_routes=4 * routes,
        hidden_fp8=tokens * hidden if fp8 else 0,
        hidden_scales=4 * tokens * ceil_div(hidden, hidden_group) if hidden_group else 0,
        activations=2 * routes * width if group or not fp8 else 0,
        activations_fp8=routes * width if fp8 else 0,
        activation_scales=4 * routes * ceil_div(width, group) if group else 0,
        results=max(2 * routes * hidden, partial_sum_room_bytes(problem, tokens)),
    )
    return Scratch._make([round_up(size, _ALIGNMENT_BYTES) for size in sizes])


def splits_of(depth: int) -> tuple[int, ...]:
    """The values that split-K can take."""
    return tuple(splits for splits in SPLITS if splits == 1 or depth % (splits * _LEAST_SPLIT_DEPTH) == 0)


def partial_sum_room_bytes(problem: Problem, tokens: int) -> int:
    """What is set aside for one GEMM's partial sums."""
    routes = min(tokens * problem.top_k, _MOST_SPLIT_ROUTES)
    gemms = (problem.up_size, problem.hidden_size), (problem.hidden_size, problem.intermediate_size)
    sums_per_route = [splits * rows for rows, depth in gemms for splits in splits_of(depth)[1:]]
    return min(4 * routes * max(sums_per_route, default=0), _MOST_PARTIAL_BYTES)
