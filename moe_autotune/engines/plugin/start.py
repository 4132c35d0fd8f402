"""The one plugin behind all four variables. Until one of them needs it, nothing heavy is imported."""

import os
import pkgutil
from collections.abc import Sequence

from moe_autotune.core.variables import ENTRIES_VARIABLE
from moe_autotune.engines.plugin.flashinfer_preload import preload_entries
from moe_autotune.engines.plugin.log import Log


def start_plugin(hooks: str, hook_variables: Sequence[str], log: Log) -> None:
    """`hooks` is the "module:function" that enters the engine's layers, which those variables need."""
    if export := read_variable(ENTRIES_VARIABLE):
        preload_entries(export, log)
    if not any(map(read_variable, hook_variables)):
        return
    try:
        install = pkgutil.resolve_name(hooks)
    except Exception as error:  # it imports private parts of Triton, and vLLM lets a plugin's error stop the server
        log.warning(f"moe-autotune is off: it does not load with these libraries ({error}). Upgrade it.")
        return
    install(log)


def read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()
