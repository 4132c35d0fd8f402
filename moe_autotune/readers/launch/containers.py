"""The containers of a Kubernetes manifest or a Compose file: what each one runs, and with which variables."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import shown
from moe_autotune.planning.launch import VisibleGpus
from moe_autotune.readers.launch.command_line import find_launcher
from moe_autotune.readers.launch.serve_command import Site


@dataclass(frozen=True, kw_only=True)
class Container(Site):
    entry_point: list[str] | None  # None for the image's own
    entry_point_key: str
    arguments: list[str]
    variables: dict[str, str]
    folder: str
    unread: list[str]


def require_one_program(image: str, arguments: Sequence[str], entry_point_key: str) -> None:
    """For an image whose entry point is the server."""
    first = "".join(arguments[:1])
    if find_launcher(arguments[:2]) or re.fullmatch(r"(\S*/)?(python[\d.]*|(ba)?sh)|serve", first):
        raise InputError(
            f"{shown(image)} starts the server by itself, which would get {shown(first)} as an argument. "
            f"Leave only the model and the flags, or put the program into {entry_point_key}."
        )


def counted_gpus(count: str, source: str) -> VisibleGpus | None:
    return VisibleGpus(int(count), source) if re.fullmatch("[1-9][0-9]{0,3}", count) else None


def mapping_at(parent: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Each key leads one level down."""
    for key in keys:
        value = parent.get(key) or {}
        if not isinstance(value, dict):
            raise InputError(f"{key} is {shown(value)}; it must hold keys and their values.")
        parent = {str(name): item for name, item in value.items()}
    return parent


def text_at(parent: Mapping[str, Any], *keys: str) -> str:
    return as_text(mapping_at(parent, *keys[:-1]).get(keys[-1]))


def list_at(parent: Mapping[str, Any], key: str) -> list[Any]:
    value = parent.get(key) or []
    if not isinstance(value, list):
        raise InputError(f"{key} is {shown(value)}; it must be a list.")
    return value


def mappings_at(parent: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    return [mapping_at({key: item}, key) for item in list_at(parent, key)]


def as_text(value: object) -> str:
    """A scalar that YAML may have taken for a number or a switch."""
    if isinstance(value, dict | list):
        raise InputError(f"{shown(value)} stands where text belongs. Put it in quotes.")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def unquoted_value(values: Sequence[object], tool: str) -> str:
    """Why the tool refuses a list that must hold only text, if it does."""
    bare = [as_text(value) for value in values if isinstance(value, int | float)]
    return f"{tool} takes only text where {bare[0]} stands. Put it in quotes." if bare else ""
