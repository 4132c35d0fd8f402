"""Finding backends and exporters by name: ours, and those that other packages declare as entry points."""

import functools
import pkgutil
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Generic, TypeVar

from moe_autotune.core.errors import InputError, suggestion

BACKEND_GROUP = "moe_autotune.backends"
EXPORTER_GROUP = "moe_autotune.exporters"

T = TypeVar("T")


class Registry(Generic[T]):
    """Classes by name. Ours are imported when first asked for, and no other package can replace one."""

    def __init__(self, noun: str, group: str, base: type[T], ours: Mapping[str, str]) -> None:
        """Each of our classes is given as "module:Class"."""
        self._noun = noun
        self._group = group
        self._base = base
        self._ours = ours

    def __iter__(self) -> Iterator[str]:
        yield from self._ours
        yield from self._outside

    def __getitem__(self, name: str) -> type[T]:
        if name in self._ours:
            return pkgutil.resolve_name(self._ours[name])
        if name not in self._outside:
            raise InputError(f"Unknown {self._noun} {name!r:.60}. {suggestion(name, self)}")
        return self._outside[name]

    @functools.cached_property
    def _outside(self) -> dict[str, type[T]]:
        found = {}
        for entry in metadata.entry_points(group=self._group):
            try:
                found[entry.name] = self._load(entry)
            except Exception as error:  # another package's fault must cost only its own entry
                message = f"Leaving out the {self._noun} {entry.name} ({entry.value}): {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return dict(sorted(found.items()))

    def _load(self, entry: metadata.EntryPoint) -> type[T]:
        if entry.name in self._ours:
            raise InputError("moe-autotune has one of that name")
        loaded = entry.load()
        if not (isinstance(loaded, type) and issubclass(loaded, self._base)):
            raise InputError(f"it is not a subclass of {self._base.__name__}")
        if getattr(loaded, "name", None) != entry.name:
            raise InputError("its class has another `name`")
        return loaded
