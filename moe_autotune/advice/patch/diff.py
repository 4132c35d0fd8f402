"""A unified diff that copies only the lines that it may."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_MOST_CONTEXT_LINES = 3
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class _Block(NamedTuple):
    """Lines of the old text, and those that take their place."""

    start: int
    end: int
    added: list[str]


def removed_lines(old: str, new: str) -> list[str]:
    lines = _LINE.findall(old)
    return [line for block in _blocks(lines, _LINE.findall(new)) for line in lines[block.start : block.end]]


def unified_diff(name: str, saved: str, old: str, new: str, may_copy: Callable[[str], bool]) -> str:
    """From `old` to `new`, for the file whose text is `saved`: that is `old`, with its own line endings and mark."""
    lines, saved_lines = _LINE.findall(old), _LINE.findall(saved)
    blocks = _blocks(lines, _LINE.findall(new))
    parts, shift = [f"--- a/{name}\n+++ b/{name}\n"], 0
    for index, block in enumerate(blocks):
        # A hunk's context is the same on both sides, or else patch takes it for the file's start or end.
        gaps = [block.start - each.end for each in blocks[:index]]
        gaps += [each.start - block.end for each in blocks[index + 1 :]]
        most = min([_MOST_CONTEXT_LINES, *(gap // 2 for gap in gaps)])
        width = max(width for width in range(most + 1) if all(map(may_copy, _around(lines, block, width))))
        first, last = max(block.start - width, 0), min(block.end + width, len(lines))
        growth = len(block.added) - (block.end - block.start)
        parts.append(f"@@ -{_span(first, last - first)} +{_span(first + shift, last - first + growth)} @@\n")
        parts += _marked(" ", saved_lines[first : block.start])
        parts += _marked("-", saved_lines[block.start : block.end])
        parts += _marked("+", _as_saved(block, saved_lines))
        parts += _marked(" ", saved_lines[block.end : last])
        shift += growth
    return "".join(parts)


def _blocks(old: list[str], new: list[str]) -> list[_Block]:
    steps = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [_Block(start, end, new[first:last]) for kind, start, end, first, last in steps if kind != "equal"]


def _around(lines: list[str], block: _Block, width: int) -> list[str]:
    return [*lines[max(block.start - width, 0) : block.start], *lines[block.end : block.end + width]]


def _as_saved(block: _Block, saved_lines: list[str]) -> list[str]:
    has_crlf = any(line.endswith("\r\n") for line in saved_lines[max(block.start - 1, 0) : block.start + 1])
    added = [line.replace("\n", "\r\n") if has_crlf else line for line in block.added]
    if block.start == 0 and added and saved_lines[0].startswith("\ufeff"):
        added[0] = "\ufeff" + added[0]
    return added


def _span(start: int, count: int) -> str:
    return f"{start + bool(count)},{count}"


def _marked(sign: str, lines: list[str]) -> Iterator[str]:
    return (sign + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n") for line in lines)
