"""Ways to put words into a command's text, whatever quotes or lists it. Most are wrong, so each must be read back."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from moe_autotune.readers.launch.docker import CONTAINER_TOOLS

_ITEM = re.compile(r"""( *- +)(["']?)""")
_WORD_END = re.compile(r"""(?<=\S)(?=[\s\]"');&|]|$)""")
_RUN = re.compile(rf"""\b(?:{"|".join(CONTAINER_TOOLS)})\s+(?:container\s+)?run\b""")

Span = tuple[int, int]


def line_spans(text: str, within: Span = (0, sys.maxsize)) -> list[Span]:
    """Of the lines that the span touches, each without its line break."""
    lines = (found.span() for found in re.finditer(r"(?m)^.*\S.*$", text))
    return [(start, end) for start, end in lines if start < within[1] and end > within[0]]


def with_replaced(text: str, lines: Sequence[Span], old: str, new: str) -> Iterator[str]:
    for start, end in reversed(lines):
        for found in re.finditer(rf"(?<![\w./-]){re.escape(old)}(?![\w./-])", text[start:end]):
            yield text[: start + found.start()] + new + text[start + found.end() :]


def with_arguments(text: str, lines: Sequence[Span], words: Sequence[str], *, is_yaml: bool) -> Iterator[str]:
    """First on lines of their own, which copies nothing. The later in the command, the better."""
    joined, listed = shlex.join(words), ", ".join(map(json.dumps, words))
    for start, end in reversed(lines):
        line = text[start:end]
        indent = max(_indent(line), _indent(text[end + 1 :]) if line.endswith("\\") else "")
        if item := _ITEM.match(line):
            quote = item[2] or ('"' if any(not re.match(r"-*[a-z]", word) for word in words) else "")
            yield _after(text, end, "\n".join(f"{item[1]}{quote}{word}{quote}" for word in words))
        if line.endswith((",", "\\")):
            yield _after(text, end, indent + (f"{listed}," if line.endswith(",") else f"{joined} \\"))
        elif is_yaml or not line.rstrip().endswith(")"):
            yield _after(text, end, indent + joined)
            if is_yaml:  # a plain scalar goes on below its key
                yield _after(text, end, f"{indent}  {joined}")
    for start, end in reversed(lines):
        for found in reversed(list(_WORD_END.finditer(text[start:end]))):
            position = start + found.start()
            yield f"{text[:position]} {joined}{text[position:]}"
            if is_yaml:
                yield f"{text[:position]}, {listed}{text[position:]}"


def with_assignment(text: str, lines: Sequence[Span], assignment: str, program: str) -> Iterator[str]:
    """For that command alone, as `export` would not be."""
    for start, end in lines:
        yield f"{text[:start]}{_indent(text[start:end])}{assignment} \\\n{text[start:]}"
    for start, end in lines:
        for found in re.finditer(rf"[\w./~$-]*{re.escape(program)}[\d.]*\s", text[start : end + 1]):
            position = start + found.start()
            yield f"{text[:position]}env {assignment} {text[position:]}"


def with_docker_option(text: str, option: str) -> Iterator[str]:
    for run in _RUN.finditer(text):
        end = text.find("\n", run.end())
        if end > 0 and text[end - 1] == "\\":
            yield _after(text, end, f"{_indent(text[end + 1 :])}{option} \\")
        yield f"{text[: run.end()]} {option}{text[run.end() :]}"


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _after(text: str, line_end: int, addition: str) -> str:
    return f"{text[:line_end]}\n{addition}{text[line_end:]}"


def command_lines(text: str, number: int, words: Sequence[str]) -> list[Span]:
    """In a script: those that hold the server's program or a flag, and last those of the command at that line."""
    start = sum(len(line) + 1 for line in text.split("\n")[: number - 1])
    command = re.compile(r"(?:.*\\\n)*.*").match(text, start)
    own = line_spans(text, command.span()) if command else []
    telling = {word for word in words if word.startswith("-")} | {words[-1], "serve"}
    others = [span for span in line_spans(text) if telling & set(text[slice(*span)].split())]
    return [*(span for span in others if span not in own), *own]
