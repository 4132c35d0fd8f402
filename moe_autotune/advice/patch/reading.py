"""What our own reader makes of a file's text, for comparing it before and after an edit."""

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moe_autotune.planning.launch import Launch, ServeFile
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.launch.choice import find_commands
from moe_autotune.readers.launch.search import Search
from moe_autotune.readers.launch.serve_command import ServeCommand

_EDITED_KEYS = ("command", "args", "entrypoint")
_EXTENDED_KEYS = ("env", "environment", "volumeMounts", "volumes")


@dataclass(frozen=True)
class Reading:
    text: str
    commands: list[ServeCommand]  # all that the file has
    launches: list[Launch]  # theirs, with their arguments
    other_commands: list[list[str]]
    documents: list[Any] | None  # None for a script
    used_names: frozenset[str]  # of variables

    @classmethod
    def of(cls, file: ServeFile, text: str) -> "Reading":
        """Raises `InputError`."""
        source = Source(file.name, text, file.path)
        if source.documents is not None:
            source = replace(source, choice=file.choice)
        search = Search(file.path.parent if file.path else Path(), file.pinned, file.engine)
        find_commands(source, search)
        commands = search.findings.commands
        launches = [replace(each.launch, arguments=each.arguments()) for each in commands]
        return cls(text, commands, launches, search.findings.others, source.documents, frozenset(search.usage.names))

    def keeps_the_rest(self, before: "Reading", index: int) -> bool:
        """Whether all is as it was, but for one server's command and for at most one item of some lists."""
        if self.other_commands != before.other_commands or len(self.commands) != len(before.commands):
            return False
        place = before.commands[index].site.place
        if not place:
            return True
        (rest, lists), (rest_before, lists_before) = self._taken_apart(place), before._taken_apart(place)
        lost = [item for key, items in lists_before.items() for item in items if item not in lists[key]]
        return rest == rest_before and all("moe-autotune" in str(item) or _is_variable(item) for item in lost)

    def _taken_apart(self, place: tuple[str | int, ...]) -> tuple[Any, dict[tuple[int, str], list[Any]]]:
        rest, lists = copy.deepcopy(self.documents), {}
        depths = [len(place), len(place) - 2] if "containers" in place else [len(place)]  # a pod has the volumes
        for depth in depths:
            holder = value_at(rest, place[:depth])
            for key in _EDITED_KEYS:
                holder.pop(key, None)
            for key in _EXTENDED_KEYS:
                items = holder.pop(key, None) or []
                if isinstance(items, dict):
                    items = [f"{name}={value}" for name, value in items.items()]
                lists[depth, key] = items
        return rest, lists


def value_at(documents: Any, place: Sequence[str | int]) -> Any:
    return functools.reduce(operator.getitem, place, documents)


def _is_variable(item: Any) -> bool:
    """With a value of its own, which the comparison of the servers then covers."""
    return "value" in item if isinstance(item, dict) else "=" in str(item) and not str(item).endswith("=None")
