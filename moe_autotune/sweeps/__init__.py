"""Benchmark sweeps: tune and time every combination that a file lists."""
