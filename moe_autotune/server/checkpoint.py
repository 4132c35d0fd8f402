"""How a checkpoint is quantized, beyond its experts' precision. Engines choose kernels by these details."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.core.formats import Precision


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The defaults describe an unquantized checkpoint, or with `--precision` the usual one of that precision."""

    method: str = ""  # fp8, modelopt, compressed_tensors, mxfp4, awq, gptq and so on; online for --quantization
    weights_only: bool = False  # whether inputs stay in 16 bits, though the precision usually quantizes them
    dynamic_inputs: bool = False  # whether FP8's one scale for a whole input is found in each call
    group_size: int | None = None  # of int4 scales, with -1 for a whole row; None is the format's own
    has_zero_points: bool = False
    is_mixed: bool = False  # whether it lists a precision for each module
    quantizes_shared_experts: bool = True  # as it does the routed ones
    has_fp8_cache: bool = False  # whether it asks for an FP8 KV cache
    # As published: `quantization_config` over `hf_quant_config.json`'s `quantization`. A preset's is cut short.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def bytes_per_weight(self, precision: Precision) -> float:
        """Scales and zero points included."""
        if precision is not Precision.INT4 or self.group_size is None:
            return precision.facts.bytes_per_weight
        group_bytes = 2.5 if self.has_zero_points else 2
        return 0.5 + max(group_bytes / self.group_size, 0)
