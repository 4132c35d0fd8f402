"""FP4 with an FP8 scale for each 16 values, under a float32 one for the tensor. Inputs take the same form."""

from moe_autotune.core.formats.format import Format

FORMAT = Format(
    weight_bits=4,
    input_bits=4,
    scale_bytes_per_weight=1 / 16,
    scale_group=16,
    # A kernel that rounds as the reference does is within 1%. Storing other values between the GEMMs costs about 3%,
    # and not quantizing the inputs 16%.
    tolerance=4e-2,
    codec=f"{__name__}.codec:Nvfp4Codec",
)
