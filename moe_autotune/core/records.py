"""Frozen dataclasses to and from JSON, with their types checked on the way in."""

import dataclasses
import enum
import functools
import hashlib
import json
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from moe_autotune.core.errors import InputError

T = TypeVar("T")
# For a dataclass field's `metadata`. A new field that is left out at its default changes no older record or digest.
NOT_RECORDED = {"recorded": "never"}
RECORDED_IF_SET = {"recorded": "if set"}
_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,20})(\.[0-9]+)?(e[+-]?[0-9]{1,2})?")
_type_hints = functools.cache(typing.get_type_hints)


def to_record(value: Any) -> Any:
    """Plain dicts, lists and scalars for `json.dumps`."""
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if _is_recorded(value, field)]
        return {field.name: to_record(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {key: to_record(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_record(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def from_record(kind: type[T], record: Any, where: str = "") -> T:
    """The reverse of `to_record`. An `InputError` names the first field that is missing, unknown or mistyped."""
    return typing.cast(T, _convert(kind, record, where))


def digest(*values: Any) -> str:
    """A short, stable name for some records."""
    return hashlib.sha256(json.dumps(to_record(values), sort_keys=True).encode()).hexdigest()[:12]


def plain_number(value: Any) -> Any:
    """Undoes what editors and other tools do to JSON: `"32"` and `32.0` become 32, and `"true"` becomes True."""
    if isinstance(value, str) and _SCALAR.fullmatch(text := value.strip().lower()):
        value = json.loads(text)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _is_recorded(owner: Any, field: "dataclasses.Field[Any]") -> bool:
    if field.metadata == RECORDED_IF_SET:
        return getattr(owner, field.name) != field.default
    return field.metadata != NOT_RECORDED


def _convert(kind: Any, value: Any, where: str) -> Any:
    if kind is Any:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if {int, float, bool} & {kind, *arguments}:
        value = plain_number(value)
    if origin in (types.UnionType, typing.Union):
        if type(value) in arguments and type(value) is not float:
            return value
        return _convert(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is Mapping and isinstance(value, dict):
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _convert_fields(kind, value, where)
    if isinstance(kind, enum.EnumType) and value in [member.value for member in kind]:  # type: ignore[var-annotated]
        return kind(value)
    if kind is float:
        if type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value):
            return float(value)
    elif type(value) is kind:
        return value
    raise InputError(f"{where.lstrip('.') or 'the top level'} cannot be {value!r:.60}")


def _convert_fields(kind: Any, record: dict[str, Any], where: str) -> Any:
    hints = _type_hints(kind)
    fields = {field.name: field for field in dataclasses.fields(kind) if field.metadata != NOT_RECORDED}
    for name in record.keys() - fields.keys():
        raise InputError(f"{where}.{name:.60} is not a known field".lstrip("."))
    for name, field in fields.items():
        if name not in record and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{where}.{name} is missing".lstrip("."))
    return kind(**{name: _convert(hints[name], item, f"{where}.{name}") for name, item in record.items()})
