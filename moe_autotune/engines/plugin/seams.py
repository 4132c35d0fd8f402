"""Checking that an engine's function is still the one that a plugin was written for."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from moe_autotune.core.versions import release
from moe_autotune.engines.engine import Engine


class ChangedEngineError(Exception):
    """The engine is not as the plugin knows it."""


def why_unusable(engine: Engine, error: Exception) -> str:
    """Why our code met that error in the installed engine, and what would help. It can follow "because"."""
    installed = engine.releases.installed()
    title = f"{engine.title} {installed.version}" if installed else f"this {engine.title}"
    if installed and not engine.releases.is_tunable(installed):
        return f"{title} is too old ({error}). Upgrade it"
    library = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if library not in ("", engine.name):
        return f"{title} cannot import what it needs of {library} ({error}). Install the libraries that it asks for"
    newest = engine.releases.versions[-1]
    if installed and release(installed.version) > release(newest):
        return f"{title} differs from {newest}, the newest that we know ({error}). Upgrade moe-autotune"
    return f"{title} differs from the releases that we know ({error}). It may be patched, or have other libraries"


def parameter_names(function: Callable[..., Any], known: Collection[str], needed: Collection[str]) -> tuple[str, ...]:
    """In order. Any that is not `known` might hold a row for each token, or change what the others mean."""
    names = tuple(inspect.signature(function).parameters)
    title = getattr(function, "__qualname__", function)
    if unknown := set(names) - set(known):
        raise ChangedEngineError(f"{title} takes {', '.join(sorted(unknown))}")
    if missing := set(needed) - set(names):
        raise ChangedEngineError(f"{title} takes no {', '.join(sorted(missing))}")
    return names


def by_name(names: tuple[str, ...], positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments. `inspect` would take microseconds over it."""
    return dict(zip(names, positional, strict=False), **named) if positional else named
