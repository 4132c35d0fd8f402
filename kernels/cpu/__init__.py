"""The MoE layer on a CPU."""
