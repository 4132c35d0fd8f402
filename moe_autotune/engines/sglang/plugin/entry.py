"""The entry point that SGLang runs in each of its processes. Until it is switched on, it imports nothing heavy."""

import os

from moe_autotune.core.variables import KERNELS_VARIABLE, WORKSPACE_VARIABLE


def register() -> None:
    """Do what our variables ask for, if either is set. docs/plugins.md describes them."""
    if any(os.environ.get(name, "").strip() for name in (WORKSPACE_VARIABLE, KERNELS_VARIABLE)):
        from moe_autotune.engines.sglang.plugin.hooks import install

        install()
