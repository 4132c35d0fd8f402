"""FP8 with a scale for each tensor and a calibrated one for its input, or else for each channel and each token."""

from moe_autotune.core.formats.format import Format

FORMAT = Format(
    weight_bits=8,
    input_bits=8,
    is_fp8=True,
    tolerance=3.5e-2,  # Hopper sums a whole row in its short FP8 accumulator, not 128 values at a time
    codec=f"{__name__}.codec:Fp8Codec",
)
