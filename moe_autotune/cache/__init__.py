"""The tactic cache: what it holds, its file, and which cache serves."""

from moe_autotune.cache.result import BackendResult, Rejection, Winner
from moe_autotune.cache.tactic_cache import TacticCache

__all__ = ["BackendResult", "Rejection", "TacticCache", "Winner"]
