"""What a log shows of the MoE kernel's settings: the engine's tables, FlashInfer's tuner and our plugin."""

import re

from moe_autotune.core.variables import (
    CACHE_VARIABLE,
    ENTRIES_SUBFOLDER,
    ENTRIES_VARIABLE,
    KERNELS_VARIABLE,
    WORKSPACE_VARIABLE,
)
from moe_autotune.engines.engine import Engine
from moe_autotune.engines.log_format import Facts, Line
from moe_autotune.server.start_log import Tuning

_WARNINGS = r"moe-autotune (?:is off|leaves|cannot|skips|does not know|lets FlashInfer).*|.*FlashInfer's own tactics.*"
TUNING_LINES = (
    Line("moe-autotune", rf"(?P<{CACHE_VARIABLE}>)moe-autotune serves "),
    Line("moe-autotune", rf"(?P<{KERNELS_VARIABLE}>)moe-autotune runs its own kernels"),
    Line("moe-autotune", rf"(?P<{WORKSPACE_VARIABLE}>)moe-autotune runs .{{1,80}} in pieces of up to"),
    Line("moe-autotune", rf"^(?P<plugin_warning>{_WARNINGS})"),
    Line("has no entries for this GPU", r"(?P<plugin_warning>\S+ has no entries for this GPU.*)"),
    Line(" configs from ", rf"Loaded [1-9]\d* configs from (?P<{ENTRIES_VARIABLE}>.*/{ENTRIES_SUBFOLDER}/.*\.json)"),
    Line("Autotuning process ends", r"(?P<tuner>)Autotuning process ends"),
    Line("Config cache hit for", r"(?P<tuner>)Config cache hit for \S*moe"),
)


def loaded_variables(facts: Facts, engine: Engine) -> dict[str, tuple[str, ...]]:
    ours = (CACHE_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE, ENTRIES_VARIABLE)
    found = {name: facts.texts(name) for name in ours}
    tables = facts.texts("table")
    found[engine.tables.folder_variable] = [path for path in tables if not re.search(engine.log.bundled_tables, path)]
    return {name: tuple(dict.fromkeys(filter(None, paths))) for name, paths in found.items() if paths}


def find_tuning(facts: Facts, engine: Engine, kernel: str | None) -> Tuning | None:
    """FlashInfer's tuner also runs for other layers, so it counts only if the MoE kernel is FlashInfer's."""
    loaded = loaded_variables(facts, engine)
    if CACHE_VARIABLE in loaded or KERNELS_VARIABLE in loaded:
        return Tuning.PLUGIN
    if kernel and kernel.startswith("flashinfer"):
        if ENTRIES_VARIABLE in loaded:
            return Tuning.ENTRIES
        return Tuning.TUNER if facts.texts("tuner") else None
    if engine.tables.folder_variable in loaded:
        return Tuning.TABLE
    if facts.texts("table"):
        return Tuning.BUNDLED_TABLE
    return Tuning.DEFAULTS if facts.texts("missing_table") else None
