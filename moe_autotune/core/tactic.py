"""A tactic: one way for one backend to run a problem."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

Value = bool | int | str
Params = Mapping[str, Value]
UNSET = "<unset>"  # as a change: leave out an optional parameter, so that it takes its default


@dataclass(frozen=True)
class Tactic:
    """A backend's name and its parameters. Hashable; treat `params` as read-only."""

    backend: str
    params: Params

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", dict(self.params))

    def __hash__(self) -> int:
        return hash(self._items)

    @cached_property
    def _items(self) -> frozenset[object]:
        """A set remembers its hash, which serving asks for in every call, and works it out anew in another process."""
        return frozenset((self.backend, *self.params.items()))

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.params.items())

    def changed(self, params: Params) -> "Tactic":
        """This tactic with some parameters replaced."""
        merged = {**self.params, **params}
        return Tactic(self.backend, {name: value for name, value in merged.items() if value != UNSET})
