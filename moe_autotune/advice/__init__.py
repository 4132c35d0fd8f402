"""Comparing every kernel that an engine accepts with the one that it runs, and saying what to serve with."""
