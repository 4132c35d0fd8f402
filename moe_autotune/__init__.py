"""A memory-bounded autotuner for Mixture-of-Experts layers. Importing this package loads no torch."""

from moe_autotune.api import plan, tune
from moe_autotune.cache import TacticCache
from moe_autotune.core.errors import CacheError, InputError, MoeAutotuneError, StaleCacheError
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.core.tactic import Tactic

__all__ = [
    "Activation",
    "CacheError",
    "InputError",
    "MoeAutotuneError",
    "Precision",
    "Problem",
    "StaleCacheError",
    "Tactic",
    "TacticCache",
    "plan",
    "tune",
]
