"""Tokens, buckets, memory and verdicts: pure arithmetic, without torch."""
