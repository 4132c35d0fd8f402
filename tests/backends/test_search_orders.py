"""A short search sees only the first candidates, so they must be those that suit the batch."""

import statistics
from dataclasses import replace

import pytest

from moe_autotune import Problem
from moe_autotune.backends import make_space
from moe_autotune.backends.flashinfer_cutlass.catalogue import stage_kernels
from moe_autotune.backends.triton.ranking import ranked_tilings
from tests.support import B200, H100

MIXTRAL = Problem(num_experts=8, top_k=2, hidden_size=4096, intermediate_size=14336)


def first_cutlass_kernels(device, tokens):
    gemm1, gemm2 = stage_kernels(replace(MIXTRAL, deterministic=True), device.arch)  # without fused finalize
    by_id = gemm1 + gemm2
    stages = make_space("flashinfer_cutlass", MIXTRAL, device).candidates(tokens).stages
    return [by_id[tactic_id] for stage in stages for change in stage[:4] for tactic_id in change.values()]


@pytest.mark.parametrize("device", [H100, B200], ids=lambda device: device.name)
def test_cutlass_starts_with_little_padding_for_a_decode_and_with_large_tiles_for_a_prefill(device):
    for kernel in first_cutlass_kernels(device, 1):
        assert kernel.tile[kernel.swapped] <= 64, "the tile's side that the tokens run along"
    for kernel in first_cutlass_kernels(device, 8192):
        assert min(kernel.tile) >= 128 and not kernel.ampere


@pytest.mark.parametrize("device", [H100, B200], ids=lambda device: device.name)
def test_triton_offers_what_the_engines_tables_choose(device):
    """In vLLM's H100 table for Mixtral in FP8, prefills have tiles of 128 by 256, and decodes 3 stages or more."""
    for gemm in make_space("triton", MIXTRAL, device).gemms:
        prefill, decode = ranked_tilings(gemm, 8192), ranked_tilings(gemm, 1)
        assert prefill[0].block_m == 128 and gemm.weight_rows(prefill[0]) >= 128
        assert statistics.median(tiling.block_m * gemm.weight_rows(tiling) for tiling in prefill) >= 128 * 128
        assert statistics.median(tiling.stages for tiling in decode) >= 3
