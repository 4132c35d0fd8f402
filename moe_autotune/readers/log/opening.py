"""Tells a log from a script or a manifest by its first bytes, and reads on from them."""

import io
import json
import re
from pathlib import Path
from typing import Any, BinaryIO

from moe_autotune.core.units import KIB
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.server.start_log import StartLog

HEAD_BYTES = 512 * KIB

_OTHER_SUFFIXES = (".sh", ".bash", ".yaml", ".yml")
_SIGNS = "|".join(
    [
        r"Traceback \(most recent call last\):",
        r'"levelname": "',
        *(f"{engine.log.opening.pattern}|{engine.log.stamp}" for engine in ENGINES.values()),
    ]
)
_MANIFEST = re.compile(r'^apiVersion:|^services:|^ {0,4}"apiVersion"', re.MULTILINE)


def is_log(name: str, head: bytes) -> bool:
    """A script may quote a log in a comment, and a manifest the last words of its container."""
    suffix = Path(name).suffix.lower()
    if suffix in (".log", *_OTHER_SUFFIXES):
        return suffix == ".log"
    text = head.decode(json.detect_encoding(head), errors="replace")
    if text.startswith("#!") or _MANIFEST.search(text):
        return False
    lines = (text[text.rfind("\n", 0, sign.start()) + 1 : sign.start()] for sign in re.finditer(_SIGNS, text))
    return any(not re.match(r"\s*#(?!033)|.*\b(?:grep|echo) ", before) for before in lines)


def read_rest(head: bytes, rest: BinaryIO, name: str, choice: str, size_bytes: int) -> StartLog:
    """A pipe cannot go back for what `is_log` has seen, and has no size."""
    from moe_autotune.readers.log.reader import read_log_bytes
    from moe_autotune.readers.log.starts import require_within_limit

    require_within_limit(size_bytes, name)
    return read_log_bytes(io.BufferedReader(_Joined(head, rest)), name, choice)


class _Joined(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
