"""Makes a line of a log fit to show. Errors repeat their input, and that may be a key."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moe_autotune.readers.launch.privacy import HIDDEN, is_flag_name

_LONGEST = 300
_SHORTEST_SECRET = 4
_SECRET_NAME = r"(?:key|token|secret|passw(?:or)?d|credentials?|auth\w*)"
_ECHOED_INPUT = re.compile(r" \[type=\w+, input_value=.*")  # pydantic's
_SECRETS = (
    re.compile(r"\b((?:Bearer|Basic) +)\S+"),
    re.compile(r"()\b\w+://\S+"),
    re.compile(r"()\b(?:hf_(?=\w*[A-Z\d])\w{12,}|sk-[\w-]{8,}|(?=[a-z]*[A-Z\d])(?=[A-Za-z]*\d)[A-Za-z\d]{32,})"),
    re.compile(rf"(?i)((?:--[\w-]*{_SECRET_NAME} +|{_SECRET_NAME}['\"]?(?:=|: )['\"]?))[^\s'\",]+"),
)


def quotable(line: str, secrets: Iterable[str]) -> str:
    line = _ECHOED_INPUT.sub("", line[: 20 * _LONGEST]).strip()
    start, is_listed, words = line.partition("unrecognized arguments:")
    if is_listed:
        names = (word.partition("=")[0] for word in words.split())
        line = f"{start}{is_listed} {' '.join(filter(is_flag_name, names))}"
    for secret in sorted(secrets, key=len, reverse=True):
        line = line.replace(secret, HIDDEN)
    for pattern in _SECRETS:
        line = pattern.sub(rf"\1{HIDDEN}", line)
    line = "".join(character if character.isprintable() else "?" for character in line)
    if len(line) <= _LONGEST:
        return line
    sentences, is_ended, _ = line[:_LONGEST].rpartition(". ")
    return f"{sentences}." if is_ended else line[:_LONGEST] + " ..."


def secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """The texts that arguments hold under a name such as `api_key`, at any depth."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from secrets_in(inner, f"{name} {key}")
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in(inner, name)
    elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and re.search(rf"(?i){_SECRET_NAME}(?![a-z])", name):
        yield value
