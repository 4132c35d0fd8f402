"""Single values as people type them. Each parser takes the value and the name to blame for it."""

import json
import os
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from moe_autotune.core.buckets import MAX_TOKENS
from moe_autotune.core.errors import InputError, suggestion

MAX_BYTES = 2**46
MAX_SECONDS = 366 * 86400
SWITCH_WORDS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}

# Separators count only between groups of three digits, so that a decimal comma is refused and not dropped.
_NUMBER = r"(?:[1-9]\d{0,2}(?:[, ']\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:[eE][+-]?\d{1,2})?|\.\d+"
_QUANTITY = re.compile(rf"\+?({_NUMBER}) *([a-zA-Z%]*)")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) *([a-z]+) *")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    "ms": 0.001,
}


class UnclearNumber(str):
    """Digits with commas in a YAML list, as in `[32,768]`: one number, or several."""


def builtin(value: Any) -> Any:
    """A scalar of NumPy's or torch's as Python's own. Any other value stays as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def shown(value: object) -> str:
    """A value for a message: short, and with control characters escaped."""
    if isinstance(value, int) and abs(value) >= 10**40:
        return "a number of over 40 digits"
    brief = reprlib.Repr()
    brief.maxstring, brief.maxlevel = 100, 2
    return "empty" if value is None else brief.repr(value)


def printable(text: str) -> str:
    """A name from a user's file, safe to print on one line."""
    return "".join(character if character.isprintable() else "?" for character in text[:200])


def parse_count(value: object, name: str, *, least: int = 1, most: int = MAX_TOKENS) -> int:
    """A whole number, such as 8192, "32,768" or "32K". As in vLLM, `k` is 1,000 and `K` is 1,024."""
    _refuse_unclear(value, name)
    number, unit = _quantity(value)
    if number is not None and (scale := _scale(unit)):
        count = number * scale
        if count.denominator == 1 and least <= count <= most:
            return int(count)
    raise InputError(f"{name} is {shown(value)}; it must be a whole number from {least:,} to {most:,}.")


def _refuse_unclear(value: object, name: str) -> None:
    if isinstance(value, UnclearNumber):
        joined, apart = value.replace(",", ""), value.replace(",", ", ")
        raise InputError(
            f"{name} has {value:.40} in a list, where commas separate the items. "
            f"Write {joined:.40} for one number, or {apart:.40} for several."
        )
    if dotted := re.fullmatch(r"([1-9]\d{0,2})\.(000)", _text(value)):
        raise InputError(f"{name} is {dotted[0]}, which may mean {dotted[1]} or {dotted[1]}000. Write one of those.")


def count_or_none(value: object, *, most: int = MAX_TOKENS) -> int | None:
    """A whole number from 0 up, for a value that planning can do without."""
    try:
        return parse_count(value, "", least=0, most=most)
    except InputError:
        return None


def parse_bytes(value: object, name: str) -> int:
    """A size, such as "14GiB", "14G" (the same) or "15 GB" (decimal). A bare number is bytes."""
    number, unit = _quantity(value)
    if unit.lower().endswith("b"):
        unit = unit[:-1].lower()
    elif number is not None and not unit and 0 < number < 1024:
        raise InputError(f"{name} is {shown(value)}, which has no unit. Write it as in {float(number):g}GiB.")
    if number is not None and (scale := _scale(unit)) and 1 <= number * scale <= MAX_BYTES:
        return int(number * scale)
    raise InputError(f"{name} is {shown(value)}; it must be a size such as 14GiB or 500MB, above 0 and up to 64TiB.")


def parse_duration(value: object, name: str) -> float:
    """Seconds, from "90s", "10m", "1h30m" or a bare number of seconds."""
    number, unit = _quantity(value)
    seconds = float(number) if number is not None and not unit else 0.0
    text = _text(value).lower()
    parts = _DURATION_PART.findall(text)
    if parts and not _DURATION_PART.sub("", text) and all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"{name} is {shown(value)}; it must be a time such as 90s, 10m or 1h, up to a year.")
    return seconds


def parse_number(value: object, name: str) -> float:
    """A number from 0 up."""
    number, unit = _quantity(value)
    if number is None or unit:
        raise InputError(f"{name} is {shown(value)}; it must be a number from 0 up.")
    return float(number)


def parse_fraction(value: object, name: str) -> float:
    """A share, such as 0.9 or "90%"."""
    number, unit = _quantity(value)
    if number is not None and unit in ("", "%") and 0 < (share := number / (100 if unit else 1)) <= 1:
        return float(share)
    raise InputError(f"{name} is {shown(value)}; it must be a fraction above 0 and up to 1, such as 0.9.")


def parse_switch(value: object, name: str) -> bool:
    value = builtin(value)
    word = str(value).lower() if isinstance(value, bool) else _text(value).lower()
    if word not in SWITCH_WORDS:
        raise InputError(f"{name} is {shown(value)}; it must be true or false.")
    return SWITCH_WORDS[word]


def parse_text(value: object, name: str) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif type(value) is int:  # as in `gpu: 4090`
        value = _text(value)
    if isinstance(value, str) and 0 < len(value.strip()) <= 4096 and "\0" not in value:
        return value.strip()
    raise InputError(f"{name} is {shown(value)}; it must be a name or path of up to 4,096 characters.")


def parse_word(value: object, name: str) -> str:
    """A name, in lower case and with underscores."""
    return key_name(parse_text(value, name))


def parse_choice(value: object, name: str, choices: Iterable[str]) -> str:
    """One of the choices, in any case and with dashes or underscores."""
    by_key = {key_name(choice): choice for choice in choices}
    if (word := key_name(_text(value))) not in by_key:
        raise InputError(f"{name} is {shown(value)}, which is not known. {suggestion(word, by_key.values())}")
    return by_key[word]


def parse_mapping(value: object, name: str) -> Mapping[str, Any]:
    """A mapping, or one written as JSON."""
    try:
        mapping = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        mapping = None
    if not isinstance(mapping, Mapping):
        raise InputError(f"""{name} is {shown(value)}; it must be a mapping, such as '{{"key": 1}}' in quotes.""")
    return {str(key): item for key, item in mapping.items()}


def key_name(key: object) -> str:
    """A key or flag in one spelling: `--Max-Num-Seqs` becomes `max_num_seqs`."""
    return re.sub(r"[-\s]+", "_", printable(_plain(str(key)[:400])).lstrip("-").lower())


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def _text(value: object) -> str:
    """A short scalar as text; anything else gives ""."""
    value = builtin(value)
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return ""
    if isinstance(value, int) and abs(value) >= 10**40:
        return ""
    return _plain(str(value)) if len(str(value)) <= 100 else ""


def _plain(text: str) -> str:
    """With full-width letters and any kind of space made plain."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _quantity(value: object) -> tuple[Fraction | None, str]:
    if match := _QUANTITY.fullmatch(_text(value)):
        return Fraction(re.sub("[, '_]", "", match[1])), match[2]
    return None, ""


def _scale(unit: str) -> int | None:
    """`k` is 1,000; `K` and `ki` are 1,024."""
    if not unit:
        return 1
    if unit[0].lower() not in "kmgt" or unit[1:].lower() not in ("", "i"):
        return None
    return (1024 if unit[1:] or unit.isupper() else 1000) ** ("kmgt".index(unit[0].lower()) + 1)
