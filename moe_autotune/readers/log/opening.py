"""Tells a log from a script or a manifest by its first bytes."""

import json
import re
from pathlib import Path

from moe_autotune.core.units import KIB
from moe_autotune.engines.catalog import ENGINES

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
