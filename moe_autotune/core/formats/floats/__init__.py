"""Weights that are stored as they are."""

from moe_autotune.core.formats.format import Format

_CODEC = f"{__name__}.codec:FloatCodec"

BF16 = Format(weight_bits=16, input_bits=16, tolerance=1.2e-2, float_dtype="bfloat16", codec=_CODEC)
FP16 = Format(weight_bits=16, input_bits=16, tolerance=2e-3, float_dtype="float16", codec=_CODEC)
FP32 = Format(weight_bits=32, input_bits=32, tolerance=2e-5, float_dtype="float32", codec=_CODEC)
