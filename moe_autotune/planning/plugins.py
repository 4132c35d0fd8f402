"""Whether an engine loads the plugin that our variables need. `plan`, the advice and `verify` all ask here."""

from collections.abc import Mapping

from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.engine import Engine

_PLUGIN = "moe_autotune"  # as pyproject.toml names its entry points
_OUR_VARIABLES = (WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE, ENTRIES_VARIABLE)


def left_out(engine: Engine, variables: Mapping[str, str], variable: str) -> str | None:
    """Why a server with those variables would not act on this one, to follow "because"."""
    listed = variables.get(engine.plugins_variable)
    if variable not in _OUR_VARIABLES or listed is None or engine.lists_plugin(listed, _PLUGIN):
        return None
    return f"{engine.plugins_variable} does not list {_PLUGIN}"


def with_plugins(engine: Engine, variables: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to a server that has `variables`: `added`, and a longer list of plugins if they need it."""
    together = {**variables, **added}
    if not any(left_out(engine, together, each) for each in added):
        return dict(added)
    listed = together[engine.plugins_variable]
    return {**added, engine.plugins_variable: f"{listed},{_PLUGIN}" if listed else _PLUGIN}
