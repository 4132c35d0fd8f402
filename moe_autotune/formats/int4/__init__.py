"""Four-bit integers with a 16-bit scale for each 32 values. Inputs stay in 16 bits."""

from moe_autotune.formats.format import Format

FORMAT = Format(
    weight_bits=4, input_bits=16, scale_bytes_per_weight=2 / 32, scale_group=32, tolerance=1.2e-2, codec=None
)
