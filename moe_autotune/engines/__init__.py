"""Exports and hooks that make results count in vLLM, SGLang and transformers."""
