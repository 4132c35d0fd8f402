"""How a problem is spelled in a call to `cutlass_fused_moe`. Types are named, so that this needs no torch."""

from typing import NamedTuple

from moe_autotune.core.device import Device, Family
from moe_autotune.core.formats import Precision


class Operands(NamedTuple):
    input_dtype: str
    weight_dtype: str
    output_dtype: str = "bfloat16"
    weights_per_item: int = 1


OPERANDS = {
    Precision.BF16: Operands("bfloat16", "bfloat16"),
    Precision.FP16: Operands("float16", "float16", "float16"),
    Precision.FP8: Operands("float8_e4m3fn", "float8_e4m3fn"),
    Precision.FP8_BLOCK: Operands("bfloat16", "float8_e4m3fn"),
    Precision.NVFP4: Operands("bfloat16", "int64", weights_per_item=16),  # or the input as uint8, already quantized
    Precision.MXFP4: Operands("float8_e4m3fn", "int64", weights_per_item=16),
}
_MIXED_OPERANDS = Operands("bfloat16", "uint8", weights_per_item=2)
# FP4 scales are stored in tiles of 128 rows by 4 columns.
SCALE_TILE_ROWS, SCALE_TILE_COLUMNS = 128, 4

# FlashInfer's `ActivationType`.
ACTIVATION_TYPES = {"swiglu": 3, "geglu": 4, "relu2": 6, "geglu_tanh": 8}
# vLLM and SGLang ask for the exact GELU whichever the model has.
ENGINE_ACTIVATION_TYPES = {**ACTIVATION_TYPES, "geglu_tanh": ACTIVATION_TYPES["geglu"]}


def has_mixed_input(precision: Precision, device: Device) -> bool:
    """Whether the GEMMs multiply bf16 inputs by MXFP4 weights. Hopper has no FP4 tensor cores, so it widens them."""
    return precision is Precision.MXFP4 and device.family is Family.HOPPER


def operands_of(precision: Precision, *, mixed: bool) -> Operands:
    return _MIXED_OPERANDS if mixed else OPERANDS[precision]


def precision_flags(precision: Precision, *, mixed: bool) -> dict[str, bool]:
    """The arguments that tell apart precisions with the same operand types."""
    return {
        "use_deepseek_fp8_block_scale": precision is Precision.FP8_BLOCK,
        "use_w4_group_scaling": mixed,
        "use_mxfp8_act_scaling": precision is Precision.MXFP4 and not mixed,
    }
