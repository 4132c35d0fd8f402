"""Four-bit integers with a 16-bit scale for each 32 values, or for another group. Inputs stay in 16 bits."""

import functools

from moe_autotune.core.formats.format import Format

WHOLE_ROW = -1  # as a group size, which is how checkpoints write it


@functools.cache
def with_group_size(group_size: int) -> Format:
    is_grouped = group_size != WHOLE_ROW
    return Format(
        weight_bits=4,
        input_bits=16,
        scale_bytes_per_weight=2 / group_size if is_grouped else 0.0,
        scale_group=group_size if is_grouped else 0,
        tolerance=1.2e-2,
        codec=f"{__name__}.codec:Int4Codec",
    )


FORMAT = with_group_size(32)
