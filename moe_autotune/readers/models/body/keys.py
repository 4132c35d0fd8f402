"""Sizes from a config, under any of their spellings."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from moe_autotune.core.values import count_or_none
from moe_autotune.server.families import Quirks

MOST_SIZE = 2**24


class UnknownShapeError(Exception):
    """A part of the model cannot be sized. The message says why, to follow "because"."""


class Keys:
    """A section of a config. A value that is no sensible size counts as missing."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @cached_property
    def quirks(self) -> Quirks:
        return Quirks(self.config.get("model_type"))

    def size(self, *names: str) -> int:
        """The first that is given, or else 0."""
        for name in names:
            if name in self.config and (size := count_or_none(self.config[name], most=MOST_SIZE)):
                return size
        return 0

    def required(self, *names: str) -> int:
        if size := self.size(*names):
            return size
        raise UnknownShapeError(f"the config has no {names[0]}")

    def is_on(self, *names: str) -> bool:
        return any(self.config.get(name) for name in names)

    def section(self, name: str) -> "Keys":
        inner = self.config.get(name)
        return Keys(inner if isinstance(inner, dict) else {})

    def entries(self, name: str) -> list[Any]:
        value = self.config.get(name)
        return value if isinstance(value, list) else []

    def entry(self, name: str, index: int) -> Any:
        """One layer's item in a list, or None."""
        entries = self.entries(name)
        return entries[index] if index < len(entries) else None

    @cached_property
    def hidden_size(self) -> int:
        return self.required("hidden_size", "d_model", "dim", "n_embd")

    @cached_property
    def heads(self) -> int:
        return self.required("num_attention_heads", "n_heads", "n_head")
