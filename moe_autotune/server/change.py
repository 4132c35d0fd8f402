"""A change to a server, as a remedy, a layout, an export or the advice makes it."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Change:
    """It holds both what a user types and what that means to a plan, so that nothing is parsed again."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the deployment, or `tune_max_num_tokens`
    flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each one's words, by the readers' key for it
    variables: Mapping[str, str] = field(default_factory=dict)  # unquoted, like those words
    effect: str = ""

    def __or__(self, later: "Change") -> "Change":
        """Both. Where they set the same thing, the later one holds."""
        return Change(
            settings={**self.settings, **later.settings},
            flags={**self.flags, **later.flags},
            variables={**self.variables, **later.variables},
            effect="; ".join(filter(None, [self.effect, later.effect])),
        )

    @property
    def flag_words(self) -> tuple[str, ...]:
        return tuple(chain.from_iterable(self.flags.values()))

    @property
    def text(self) -> str:
        """Variables, then flags, as the engine and `plan` both take them."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, *self.flag_words])


def by_flag(flag: str, setting: str, value: object, effect: str = "") -> Change:
    """One flag that gives one setting. For a switch, `flag` is the spelling that gives `value`."""
    words = (flag,) if isinstance(value, bool) else (flag, str(value))
    return Change(settings={setting: value}, flags={setting: words}, effect=effect)


def combined(changes: Iterable[Change]) -> Change:
    return reduce(Change.__or__, changes, Change())
