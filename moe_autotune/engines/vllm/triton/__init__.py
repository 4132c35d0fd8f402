"""vLLM's own Triton kernel, tuned for export as one of its tables."""
