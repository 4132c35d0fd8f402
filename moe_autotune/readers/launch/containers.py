"""The containers of a Kubernetes manifest or a Compose file: what each one runs, and with which variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import shown
from moe_autotune.readers.launch.serve_command import Mounts


@dataclass(frozen=True, kw_only=True)
class Container:
    names: tuple[str, ...]
    image: str
    entry_point: list[str] | None  # None for the image's own
    arguments: list[str]
    variables: dict[str, str]
    mounts: Mounts
    unread: list[str]


def mapping_at(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"{key} is {shown(value)}; it must hold keys and their values.")
    return {str(name): item for name, item in value.items()}


def list_at(parent: Mapping[str, Any], key: str) -> list[Any]:
    value = parent.get(key) or []
    if not isinstance(value, list):
        raise InputError(f"{key} is {shown(value)}; it must be a list.")
    return value


def mappings_at(parent: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    return [mapping_at({key: item}, key) for item in list_at(parent, key)]


def as_text(value: object) -> str:
    """A scalar that YAML may have taken for a number or a switch."""
    if isinstance(value, dict | list):
        raise InputError(f"{shown(value)} stands where text belongs. Put it in quotes.")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
