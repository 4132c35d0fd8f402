"""The tactic cache: what it holds, its file, and whether it is valid here."""

from moe_autotune.cache.tactic_cache import BackendResult, Rejection, TacticCache, Winner

__all__ = ["BackendResult", "Rejection", "TacticCache", "Winner"]
