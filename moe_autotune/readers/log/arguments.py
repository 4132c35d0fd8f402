"""Arguments as Python prints them: a dictionary or an object's fields, with objects and enums among the values."""

import re
from collections.abc import Iterator
from typing import Any

from moe_autotune.readers.files.documents import MAX_DEPTH

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|<[^<>]{0,200}>|[\w.]*\(|[^\s,:=(){}\[\]'"<]+|\S""")
_ENUM = re.compile(r"<\w+\.(\w+): ")
_CONSTANTS = {"None": None, "True": True, "False": False}
_ESCAPE = re.compile(r"\\(.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r"}


class _CutError(Exception):
    """The text ends inside a value, or leaves a part out."""


def read_arguments(text: str) -> tuple[dict[str, Any], bool]:
    """Those in the text that follows an opening bracket, and whether it reaches the closing one."""
    found: dict[Any, Any] = {}
    try:
        _read_items((match[0] for match in _TOKEN.finditer(text)), found, depth=0)
    except _CutError:
        is_whole = False
    else:
        is_whole = ... not in found.values()
    return {key: value for key, value in found.items() if isinstance(key, str) and value is not ...}, is_whole


def _read_items(tokens: Iterator[str], items: dict[Any, Any], depth: int) -> None:
    """Up to the closing bracket. An item without a name goes under its number."""
    parts: list[Any] = []
    name = None
    for token in tokens:
        if token in (",", ")", "]", "}"):
            if parts:
                items[len(items) if name is None else name] = ... if ... in parts else parts[0]
            if token != ",":
                return
            parts, name = [], None
        elif token in (":", "=") and name is None and parts:
            name, parts = str(parts[-1]), []
        else:
            parts.append(_value(token, tokens, depth))
    raise _CutError


def _value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if token in ("'", '"') or depth > MAX_DEPTH:
        raise _CutError
    if token[0] in "'\"":
        return _ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), token[1:-1])
    if token[-1] in "([{":
        inner: dict[Any, Any] = {}
        _read_items(tokens, inner, depth + 1)
        if ... in inner.values():
            return ...
        return list(inner.values()) if token in ("(", "[") else inner
    if token[0] == "<":
        return enum[1] if (enum := _ENUM.match(token)) else None
    if "..." in token or "\u2026" in token:
        return ...
    if re.fullmatch(r"-?\d{1,20}", token):
        return int(token)
    if re.fullmatch(r"-?\d{1,20}\.\d{1,20}", token):
        return float(token)
    return _CONSTANTS.get(token, token)
