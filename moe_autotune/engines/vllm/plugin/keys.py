"""vLLM saves what it finds at start-up under keys that know nothing of our plugin.

What was found with it on must not be taken up once it is off, or has other results to serve.
"""

import functools
from types import ModuleType
from typing import Any

from moe_autotune.engines.plugin.log import Log

# The KV cache's size, for which pieces may have made room.
STARTUP_PLAN = "vllm.v1.worker.startup_plan"
# FlashInfer's tactics. These files lack the operators that we serve, and vLLM tunes nothing once it finds them.
AUTOTUNE_FILES = "vllm.model_executor.warmup.flashinfer_autotune_cache"

_KEY_FUNCTIONS = {STARTUP_PLAN: "compute_plan_fingerprint", AUTOTUNE_FILES: "flashinfer_autotune_cache_hash"}


def salt_key(module: ModuleType, salt: str, log: Log) -> None:
    """Append `salt` to the key that one of those modules makes."""
    name = _KEY_FUNCTIONS[module.__name__]
    original = getattr(module, name, None)
    if original is None:
        log.warning(f"moe-autotune finds no {name} in this vLLM. To roll back, delete what it saves at start-up.")
        return
    salts = vars(original).get("moe_autotune_salts", ())
    if salt in salts:  # vLLM may load a plugin more than once
        return

    @functools.wraps(original)
    def key(*positional: Any, **named: Any) -> str:
        return f"{original(*positional, **named)}-{salt}"

    vars(key)["moe_autotune_salts"] = (*salts, salt)
    setattr(module, name, key)
