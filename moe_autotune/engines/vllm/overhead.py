"""What vLLM holds beside weights, MoE workspace and KV cache."""

from moe_autotune.server.overhead import find_overhead

__all__ = ["find_overhead"]
