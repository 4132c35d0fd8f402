"""The questions that a number format answers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Format:
    """How weights are stored, and what a GEMM on them does to its input."""

    weight_bits: int
    input_bits: int  # of a GEMM's input, as the tensor cores take it
    float_dtype: str = ""  # torch's name for the type of unquantized weights
    is_fp8: bool = False  # of the weights
    scale_bytes_per_weight: float = 0.0  # a scale for a whole tensor or row counts as nothing
    scale_group: int = 0  # how many neighbours in a row share a scale; 0 where it is the whole row or a block
    block_scaled: bool = False  # whether a square block of weights shares a scale
    tolerance: float  # a kernel's allowed error against the reference, relative and in the 2-norm
    codec: str  # the class that handles its tensors, as "module:Class"

    @property
    def bytes_per_weight(self) -> float:
        """Scales included."""
        return self.weight_bits / 8 + self.scale_bytes_per_weight

    @property
    def is_four_bit(self) -> bool:
        return self.weight_bits == 4

    @property
    def quantizes_inputs(self) -> bool:
        return self.input_bits < 16
