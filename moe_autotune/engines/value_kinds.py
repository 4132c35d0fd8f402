"""The kinds of value that the engines' flags and variables take. `tests.releases` finds each one's kind by trial."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

_SUFFIXED = r"\d+(?:\.\d+)?[kmgt]|\d+[KMGT]"


def _count(text: str) -> int:
    """As vLLM has it: 8k is 8,000, and 8K is 8,192."""
    if not re.fullmatch(_SUFFIXED, text := text.strip()):
        return int(text)
    return _scaled(text[:-1], text[-1], 1024 if text[-1].isupper() else 1000)


def _decimal_count(text: str) -> int:
    """As SGLang has it: 1M is 1,000,000, and 1Mi is 1,048,576."""
    if re.fullmatch(r"\d+[KMGT]i", text := text.strip()):
        return _scaled(text[:-2], text[-2], 1024)
    return _scaled(text[:-1], text[-1], 1000) if re.fullmatch(r"\d+(?:\.\d+)?[kMGT]", text) else int(text)


def _scaled(number: str, suffix: str, base: int) -> int:
    return int(float(number) * base ** ("kmgt".index(suffix.lower()) + 1))


def _switch(text: str) -> object:
    return ("", "1", "0", "true", "false", "yes", "no", "y", "n", "on", "off").index(text.lower())


def _positive(text: str) -> object:
    if int(text) < 1:
        raise ValueError(text)
    return text


def _json_or_text(text: str) -> object:
    return json.loads(text) if text.strip().startswith("{") and text.strip().endswith("}") else text


def json_object(text: str) -> dict[str, Any]:
    """Its numbers may have a suffix, as in 80m."""
    found = json.loads(re.sub(rf'("(?:[^"\\]|\\.)*")|\b(?:{_SUFFIXED})\b', lambda match: match[1] or "1", text))
    if not isinstance(found, dict):
        raise ValueError(text)
    return found


def decoded(value: object) -> object:
    """What a text holds as JSON. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _nothing(text: str) -> object:
    raise ValueError(text)


# Each raises `ValueError` for what it does not take, and has words for what it does.
KINDS: dict[str, tuple[Callable[[str], object], str]] = {
    "text": (str, "any text"),
    "switch": (_switch, "1 or 0"),
    "word": (_nothing, ""),
    "int": (int, "a whole number"),
    "positive": (_positive, "a whole number above 0"),
    "count": (_count, "a whole number, which may end in k, m or g, or in K, M or G"),
    "decimal_count": (_decimal_count, "a whole number, which may end in k, M or G, or in Ki, Mi or Gi"),
    "float": (float, "a number"),
    "json": (json.loads, "JSON, with double quotes"),
    "json_or_text": (_json_or_text, "JSON with double quotes, or a name"),
    "object": (json_object, "a JSON object, with double quotes"),
}


def takes(rule: Mapping[str, Any], text: str) -> bool:
    """Whether a value is of the rule's `kind`, or one of its `words`. It may ignore case, or take dashes for `_`."""
    word = text.lower() if rule.get("any_case") else text
    words = [each.lower() if rule.get("any_case") else each for each in rule.get("words", ())]
    if word in words or (rule.get("dashes") and word.replace("-", "_") in words):
        return True
    try:
        KINDS[rule.get("kind", "text")][0](text)
    except (ValueError, OverflowError, RecursionError):
        return False
    return True


def wanted(rule: Mapping[str, Any]) -> str:
    """What the rule takes, as it would end a sentence."""
    options = [KINDS[rule.get("kind", "text")][1], *rule.get("words", ())]
    *others, last = [each for each in options if each not in ("", "None")] or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last


def plain_count(rule: Mapping[str, Any], text: str) -> str:
    """A count in digits, since the engines disagree on what M means. Any other value stays as it is."""
    kind = rule.get("kind", "")
    return str(KINDS[kind][0](text)) if kind.endswith("count") and takes({"kind": kind}, text) else text
