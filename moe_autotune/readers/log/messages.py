"""A log's lines, without what terminals and collectors put round them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moe_autotune.engines.log_format import LogFormat

_PREFIX_CHARACTERS = 400
# The escape byte may be there, spelled out, or lost.
_COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\\x1b|\\u001b|\ufffd)\[[\d;]{0,20}[mKA]|\[\d{1,2}(?:;\d{1,3}){0,4}m")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_BOX = "\u2502\u2503\u2551"  # the sides of a terminal's viewer
_SERVICE = r"(?P<service>[A-Za-z][\w.-]{0,100}) +\|(?: |$)|\[(?P<pod>pod/[\w./-]{1,300})\] "
_COLLECTOR = re.compile(
    rf"(?: ?[{_BOX}] ?)?(?:\d+:(?!\d))?(?:{_SERVICE})?"  # grep -n, then Compose or kubectl --prefix
    r"(?:\[?\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)\]? (?:std(?:out|err) [FP] )?)?"
    r"(?:[A-Z][a-z]{2} +\d+ [\d:]{8} \S+ \S+\[\d+\]: )?"  # systemd
)
_JSON_TEXTS = ("log", "message", "MESSAGE", "textPayload", "exc_info")


class Message(NamedTuple):
    text: str
    process: str | None = None  # None where the line does not say
    level: str = ""


def service_of(line: str) -> str:
    """The container that wrote a line, where the logs of several may be mixed."""
    found = _COLLECTOR.match(_COLOUR.sub("", line[:_PREFIX_CHARACTERS]))
    return (found["service"] or found["pod"] or "") if found else ""


def messages(
    lines: Iterable[str], log_format: LogFormat, process: str | None = None, level: str = ""
) -> Iterator[Message]:
    """One for each plain line. A line of JSON may hold a whole traceback, or another line of JSON."""
    for line in lines:
        message = _unwrapped(Message(line, process, level), log_format)
        if not (record := _record(message.text)):
            yield message if message.text.isascii() else message._replace(text=message.text.translate(_QUOTES))
            continue
        writer = f"{record['processName']} {record.get('process')}" if "processName" in record else message.process
        inner = (line for key in _JSON_TEXTS for line in str(record.get(key) or "").splitlines())
        yield from messages(inner, log_format, writer, str(record.get("levelname", message.level)))


def _unwrapped(message: Message, log_format: LogFormat) -> Message:
    line, process, level = message
    text = _COLOUR.sub("", line).rstrip(f" \t{_BOX}")
    collector = _COLLECTOR.match(text)
    text = text[collector.end() :] if collector else text
    start = 0
    for prefix in re.finditer(log_format.prefix, text[:_PREFIX_CHARACTERS]):
        if '{"' in text[: prefix.start()]:
            break
        groups, start = prefix.groupdict(), prefix.end()
        process = process if groups["process"] is None else groups["process"]
        level = groups.get("level") or level
    return Message(text[start:], process, level)


def _record(text: str) -> dict[str, object] | None:
    if not text.startswith('{"'):
        return None
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if any(key in record for key in _JSON_TEXTS) else None
