"""FP4 with a power of two for each 32 values. Inputs are FP8, scaled in the same way."""

from moe_autotune.core.formats.format import Format

FORMAT = Format(
    weight_bits=4,
    input_bits=8,
    scale_bytes_per_weight=1 / 32,
    scale_group=32,
    tolerance=3e-2,
    codec=f"{__name__}.codec:Mxfp4Codec",
)
