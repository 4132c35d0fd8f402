"""The number formats. Each folder states its facts without torch, and has a `codec.py` for its tensors."""

from enum import StrEnum

from moe_autotune.core.formats import floats, fp8, fp8_block, int4, mxfp4, nvfp4
from moe_autotune.core.formats.format import Format


class Precision(StrEnum):
    """How expert weights are stored."""

    facts: Format

    BF16 = "bf16", floats.BF16
    FP16 = "fp16", floats.FP16
    FP32 = "fp32", floats.FP32
    FP8 = "fp8", fp8.FORMAT
    FP8_BLOCK = "fp8_block", fp8_block.FORMAT
    NVFP4 = "nvfp4", nvfp4.FORMAT
    MXFP4 = "mxfp4", mxfp4.FORMAT
    INT4 = "int4", int4.FORMAT

    def __new__(cls, name: str, facts: Format | None = None) -> "Precision":
        assert facts is not None  # the default is for type checkers, which take `Precision(name)` to call this
        member = str.__new__(cls, name)
        member._value_ = name
        member.facts = facts
        return member

    @property
    def quantized(self) -> bool:
        return self.facts.weight_bits < 16
