"""The MoE layer that serves from a cache. It looks tactics up and runs them; it never tunes."""

from moe_autotune.kernels.weights import Projection
from moe_autotune.runtime.layer import TunedMoE

__all__ = ["Projection", "TunedMoE"]
