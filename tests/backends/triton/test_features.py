import pytest
import torch

from moe_autotune.backends.triton.features import feature_cases, looping_case
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.core.units import ceil_div
from tests.support import H100

CASES = [case for case in feature_cases(H100) if not case.skipped]


def gemms(case):
    """For each GEMM, with every route on one expert: its tiling, its tiles, its programs and its steps."""
    launches = TritonRunner(case.space, torch.device("meta")).layer(case.tactic).meta_launches(case.tokens)
    grids = [launch.grid for launch in launches if "GEMM" in launch.kernel.arg_names]
    schedule = case.space.schedule(case.tactic)
    for gemm, tiling, grid in zip(case.space.gemms, (schedule.up, schedule.down), grids, strict=True):
        row_tiles = ceil_div(case.tokens * case.space.problem.top_k, tiling.block_m)
        tiles = row_tiles * ceil_div(gemm.columns, tiling.block_n)
        yield tiling, tiles, grid[0], ceil_div(gemm.depth, tiling.block_k * tiling.split_k)


@pytest.mark.parametrize("case", [looping_case(case) for case in CASES], ids=lambda case: case.name)
def test_on_an_h100_every_program_that_can_loop_gets_a_second_tile(case):
    assert case.skipped is None
    (up, up_tiles, _, up_steps), _ = both = list(gemms(case))
    assert up_steps >= up.stages >= 3
    for tiling, tiles, programs, _ in both:
        assert tiles > programs or not (tiling.persistent or tiling.strided)
    if up.block_m >= 64 and "one tile wide" not in case.name:
        assert up_tiles > 3 * H100.sm_count
