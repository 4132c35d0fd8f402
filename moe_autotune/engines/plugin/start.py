"""The one plugin behind all four variables. Until one of them needs it, nothing heavy is imported."""

import os
import pkgutil
from collections.abc import Sequence

from moe_autotune.core.variables import ENTRIES_VARIABLE
from moe_autotune.engines.plugin.flashinfer_preload import preload_entries
from moe_autotune.engines.plugin.log import Log


def start_plugin(hooks: str, hook_variables: Sequence[str], log: Log) -> bool:
    """Whether it is on. `hooks` is the "module:function" that enters the engine's layers, as those variables need."""
    export, needs_hooks = read_variable(ENTRIES_VARIABLE), any(map(read_variable, hook_variables))
    if not (export or needs_hooks):
        return False
    engine = log.engine
    installed = engine.releases.installed()
    if installed and (refusal := engine.tuning_refusal(installed)):
        log.warning(f"moe-autotune is off, because this {engine.title} is too old. {refusal}")
        return False
    if export:
        preload_entries(export, log)
    if needs_hooks:
        _install(hooks, log)
    return True


def _install(hooks: str, log: Log) -> None:
    try:
        install = pkgutil.resolve_name(hooks)
    except Exception as error:  # it imports private parts of Triton, and vLLM lets a plugin's error stop the server
        log.warning(f"moe-autotune is off, because it does not load with the libraries installed here ({error}).")
        return
    install(log)


def read_variable(name: str) -> str:
    return os.environ.get(name, "").strip()
