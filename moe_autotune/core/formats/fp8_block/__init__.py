"""FP8 with a float32 scale for each square block of weights, and for each run of that many inputs."""

import math

from moe_autotune.core.formats.format import Format

FP8_BLOCK = 128
LEAST_FP8_BLOCK = 32  # engines cut blocks down to this for a TP shard: FP8 tensor cores multiply no fewer at once


def split_block(intermediate_size: int) -> int:
    """The largest block that divides both a checkpoint's and a TP shard of that size."""
    return math.gcd(FP8_BLOCK, intermediate_size)


FORMAT = Format(
    weight_bits=8,
    input_bits=8,
    is_fp8=True,
    scale_bytes_per_weight=4 / FP8_BLOCK**2,
    block_scaled=True,
    # A kernel that rounds GEMM1's output otherwise than the reference moves some of GEMM2's inputs by a whole step,
    # which costs up to 1.8%. Not quantizing the inputs at all costs 4.5%.
    tolerance=3e-2,
    codec=f"{__name__}.codec:Fp8BlockCodec",
)
