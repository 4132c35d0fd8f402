"""Checking that an engine's function is still the one that a plugin was written for."""

import inspect
from collections.abc import Callable, Collection
from typing import Any


class ChangedEngineError(Exception):
    """The engine is not as the plugin knows it."""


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
