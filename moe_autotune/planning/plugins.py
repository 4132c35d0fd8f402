"""Whether an engine loads the plugin that our variables need. `plan`, the advice and `verify` all ask here."""

from collections.abc import Mapping

from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.engine import Engine
from moe_autotune.server.release import Release

_PLUGIN = "moe_autotune"  # as pyproject.toml names its entry points
_OUR_VARIABLES = (WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE, ENTRIES_VARIABLE)


def left_out(engine: Engine, release: Release, variables: Mapping[str, str], variable: str) -> str | None:
    """Why a server with those variables would not act on this one, to follow "because"."""
    if variable not in _OUR_VARIABLES:
        return None
    if not engine.releases.is_tunable(release):
        return f"our plugin does not work on {engine.title} {release.version}"
    return None if _is_listed(engine, variables) else f"{engine.plugins_variable} does not list {_PLUGIN}"


def way_to_load(engine: Engine, release: Release) -> str:
    """The sentence that follows what `left_out` says."""
    return "Add that, after a comma." if engine.releases.is_tunable(release) else f"Upgrade {engine.title}."


def _is_listed(engine: Engine, variables: Mapping[str, str]) -> bool:
    listed = variables.get(engine.plugins_variable)
    return listed is None or engine.lists_plugin(listed, _PLUGIN)


def with_plugins(engine: Engine, variables: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to a server that has `variables`: `added`, and a longer list of plugins if they need it."""
    together = {**variables, **added}
    if _is_listed(engine, together) or added.keys().isdisjoint(_OUR_VARIABLES):
        return dict(added)
    listed = together[engine.plugins_variable]
    return {**added, engine.plugins_variable: f"{listed},{_PLUGIN}" if listed else _PLUGIN}
