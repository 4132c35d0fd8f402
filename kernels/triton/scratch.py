"""The buffers that one call carves from the workspace."""

from typing import Generic, NamedTuple, TypeVar

from moe_autotune.kernels.triton.schedule import input_group
from moe_autotune.problem import Problem
from moe_autotune.units import ceil_div, round_up

_ALIGNMENT_BYTES = 256

T = TypeVar("T")


class Scratch(NamedTuple, Generic[T]):
    """One value per buffer, for T tokens, R = T x top-k routes and e local experts. No two buffers overlap."""

    row_ends: T  # int32 [e], where each expert's rows end
    row_routes: T  # int32 [R], the route of each row
    hidden_fp8: T  # [T, H]
    hidden_scales: T  # float32 [T, groups]
    activations: T  # [R, I] by row
    activations_fp8: T  # [R, I] by row
    activation_scales: T  # float32 [R, groups]
    results: T  # [R, H] by route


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
        results=2 * routes * hidden,
    )
    return Scratch._make([round_up(size, _ALIGNMENT_BYTES) for size in sizes])
