"""Whether an engine loads the plugin that one of our variables needs. `plan`, the advice and `verify` all ask here."""

from collections.abc import Callable, Mapping

from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.engine import Engine

# As pyproject.toml names their entry points.
_PLUGINS = {
    **dict.fromkeys((WORKSPACE_VARIABLE, CACHE_VARIABLE, KERNELS_VARIABLE), "moe_autotune"),
    ENTRIES_VARIABLE: "moe_autotune_flashinfer",
}
# Whether a list lets a plugin load. vLLM takes a space for part of a name, and an empty list for none.
_LISTS: Mapping[str, Callable[[str, str], bool]] = {
    "VLLM_PLUGINS": lambda listed, plugin: plugin in listed.split(","),
    "SGLANG_PLUGINS": lambda listed, plugin: not listed or plugin in map(str.strip, listed.split(",")),
}


def list_variable(engine: Engine) -> str:
    """The variable that limits which plugins the engine loads."""
    return f"{engine.name.upper()}_PLUGINS"


def left_out(engine: Engine, variables: Mapping[str, str], variable: str) -> str | None:
    """Why a server with those variables would not act on this one, to follow "because"."""
    name, plugin = list_variable(engine), _PLUGINS.get(variable)
    if plugin is None or name not in variables or _LISTS[name](variables[name], plugin):
        return None
    return f"{name} does not list {plugin}"


def with_plugins(engine: Engine, variables: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to a server that has `variables`: `added`, and a longer list of plugins if they need it."""
    name = list_variable(engine)
    missing = dict.fromkeys(_PLUGINS[each] for each in added if left_out(engine, {**variables, **added}, each))
    return {**added, name: ",".join(filter(None, [variables[name], *missing]))} if missing else dict(added)
