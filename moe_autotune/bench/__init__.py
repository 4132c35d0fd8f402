"""Whole servers, before and after a change, under the load of their engine's own benchmark client."""
