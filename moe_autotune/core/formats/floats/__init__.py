"""Weights that are stored as they are."""

from moe_autotune.core.formats.format import Format

BF16 = Format(weight_bits=16, input_bits=16, tolerance=1.2e-2, codec=f"{__name__}.codec:Bf16Codec")
FP16 = Format(weight_bits=16, input_bits=16, tolerance=2e-3, codec=f"{__name__}.codec:Fp16Codec")
FP32 = Format(weight_bits=32, input_bits=32, tolerance=2e-5, codec=f"{__name__}.codec:Fp32Codec")
