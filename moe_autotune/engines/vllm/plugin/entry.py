"""The entry point that vLLM runs in each of its processes. Until it is switched on, it imports nothing heavy."""

import os

from moe_autotune.core.variables import CACHE_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.plugin.log import Log


def register() -> None:
    """Do what our variables ask for, if any is set. docs/plugins.md describes them."""
    variables = WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE
    if not any(os.environ.get(name, "").strip() for name in variables):
        return
    try:
        from moe_autotune.engines.vllm.plugin.hooks import install
    except Exception as error:  # it imports private parts of Triton, and vLLM lets a plugin's error stop the server
        Log("vllm").warning(f"moe-autotune is off: it does not load with these libraries ({error}). Upgrade it.")
    else:
        install()
