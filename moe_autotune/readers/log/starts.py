"""Cuts a log of any length into its starts, and keeps of the last two only the lines that may matter."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TextIO

from moe_autotune.core.errors import InputError
from moe_autotune.core.units import KIB, MIB, format_bytes
from moe_autotune.core.values import printable
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.readers.log.messages import service_of

MAX_LOG_BYTES = 256 * MIB
FRAME_KEYWORD = ", in "  # how those begin that only a traceback has

# In characters.
_BLOCK = MIB
_LONGEST_LINE = 128 * KIB
_HEAD = 256 * KIB  # kept whole, since the arguments may be wrapped over many lines
_BEFORE = 4 * KIB  # vLLM gives its version just before its arguments
_HELD = 4 * MIB

_HITS = 200  # of each keyword, from either end
_OPENINGS = 16  # of a block, from its end


def require_within_limit(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_LOG_BYTES:
        raise InputError(
            f"{name} is larger than the limit of {format_bytes(MAX_LOG_BYTES)} for a log.",
            "Give the part with the start, as `head -n 20000` cuts it.",
        )


class Start:
    """The text from one line of arguments to the next."""

    def __init__(self, keywords: Sequence[str], engine: Engine | None = None, service: str = "", before: str = ""):
        self.engine, self.service, self.before = engine, service, before  # no engine before the first such line
        self.head = ""
        self._keywords = keywords
        self._sifted = ""
        self._fresh: list[str] = []  # sifting waits, since most starts are short, or are not among the last two
        self._fresh_characters = 0

    def add(self, text: str) -> None:
        self.head += text[: max(_HEAD - len(self.head), 0)]
        self._fresh.append(text)
        self._fresh_characters += len(text)
        if self._fresh_characters > _HELD:
            self._sift()

    def lines(self) -> list[str]:
        """Those with a keyword, but for another container's."""
        self._sift()
        return self._sifted.split("\n")[:-1]

    def _sift(self) -> None:
        text, self._fresh, self._fresh_characters = "".join(self._fresh), [], 0
        self._sifted += self._with_keywords(text)
        if len(self._sifted) > _HELD // 4:
            text = self._with_keywords(self._sifted)
            self._sifted = text if len(text) <= _HELD // 4 else f"{text[: _HELD // 8]}\n{text[-_HELD // 8 :]}"

    def _with_keywords(self, text: str) -> str:
        has_frames = ", line " in text
        keywords = [each for each in self._keywords if has_frames or not each.startswith(FRAME_KEYWORD)]
        spans = {span for keyword in keywords for span in _spans_with(keyword, text)}
        return "".join(f"{line}\n" for line in self.own(text[start:end] for start, end in sorted(spans)))

    def own(self, lines: Iterable[str]) -> list[str]:
        return [line for line in lines if not self.service or service_of(line) in ("", self.service)]


def last_starts(stream: TextIO, name: str, choice: str, keywords: Mapping[str | None, Sequence[str]]) -> list[Start]:
    """`choice` is part of a container's name, in a log that mixes several."""
    starts = deque([Start(keywords[None])], maxlen=2)
    services: dict[str, None] = {}
    before = ""
    for block in _blocks(stream, name):
        taken = 0
        for position, engine, service in _openings(block):
            if len(services) < _OPENINGS:
                services[service] = None
            if choice not in service:
                continue
            starts[-1].add(block[taken:position])
            preceding = (before + block[max(position - _BEFORE, 0) : position])[-_BEFORE:]
            starts.append(Start(keywords[engine.name], engine, service, preceding))
            taken = position
        starts[-1].add(block[taken:])
        before = block[-_BEFORE:]
    _require_one_server(name, choice, [service for service in services if service])
    return list(starts)


def _require_one_server(name: str, choice: str, services: list[str]) -> None:
    chosen = [service for service in services if choice in service]
    if len(chosen) > 1 or (choice and not chosen):
        fault = "mixes the logs of several servers" if chosen else f"has no server named {printable(choice)}"
        choices = ", ".join(f"#{service}" for service in services) or "nothing"
        raise InputError(f"{name} {fault}. After its name, add {choices}.")


def _blocks(stream: TextIO, name: str) -> Iterator[str]:
    """Whole lines. One that is too long is broken."""
    rest, total = "", 0
    while more := stream.read(_BLOCK):
        total += len(more)
        require_within_limit(total, name)
        text = rest + more
        end = text.rfind("\n") + 1
        if len(text) - end > _LONGEST_LINE:
            text, end = text + "\n", len(text) + 1
        rest = text[end:]
        yield text[:end]
    yield rest + "\n"


def _openings(block: str) -> list[tuple[int, Engine, str]]:
    found = []
    for engine in ENGINES.values():
        opening = engine.log.opening
        for start, end in _last_spans(opening.words, block, _OPENINGS):
            line = block[start:end]
            match = re.search(opening.pattern, line)
            if match and "'" not in line[: match.start()]:  # or else it is in a logged prompt
                found.append((start, engine, service_of(line)))
    return sorted(found, key=lambda each: each[0])


def _spans_with(keyword: str, text: str) -> Iterator[tuple[int, int]]:
    """Where the first and the last lines are that hold it."""
    end = 0
    for _ in range(_HITS):
        if (position := text.find(keyword, end)) < 0:
            return
        start, end = _line_around(position, text)
        yield start, end
    yield from _last_spans(keyword, text, _HITS)


def _last_spans(keyword: str, text: str, most: int) -> Iterator[tuple[int, int]]:
    start = len(text)
    for _ in range(most):
        if (position := text.rfind(keyword, 0, start)) < 0:
            return
        start, end = _line_around(position, text)
        yield start, end


def _line_around(position: int, text: str) -> tuple[int, int]:
    earliest, latest = max(position - _LONGEST_LINE, 0), min(position + _LONGEST_LINE, len(text))
    end = text.find("\n", position, latest)
    return max(text.rfind("\n", earliest, position) + 1, earliest), latest if end < 0 else end
