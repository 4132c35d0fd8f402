"""Splits a shell script into words, operators and the files that it writes. Words keep their quotes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from moe_autotune.core.errors import InputError

_GAP = re.compile(r"(?:[ \t]|\\\n|#[^\n]*)+")
_REDIRECTION = re.compile(r"(?:\d*(<<<|<<-?|>>|[<>]&|>\||[<>])|&>>?)(?!\()[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_ORDINARY = re.compile(r"""[^ \t\n;&|()<>'"`\\$]+|\$'(?:[^'\\]|\\.)*'|\\.?|\$(?![({])""", re.DOTALL)
_OPENER = re.compile(r"""\$[({]|[<>]\(|['"`]""")
_BROKEN_BACKSLASH = re.compile(r"\\[ \t]+(\n|#|\Z)")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?([A-Z_]+)['"]?[^\n)]{0,200}\n""")
_CLOSERS = {"(": ")", "{": "}", "'": "'", '"': '"', "`": "`"}


class Token(NamedTuple):
    text: str
    line: int
    kind: str = "word"  # or operator, or target: a file that output goes to


def tokenize(text: str) -> Iterator[Token]:
    position, line = 0, 1
    here_documents: list[str] = []  # the words that end those which start after this line
    while position < len(text):
        start = position
        try:
            if gap := _GAP.match(text, position):
                position = gap.end()
            elif redirection := _REDIRECTION.match(text, position):
                position = _word_end(text, redirection.end())
                if redirection[1] in ("<<", "<<-"):
                    here_documents.append(re.sub(r"""['"\\]""", "", text[redirection.end() : position]))
                elif ">" in redirection[0]:
                    yield Token(text[redirection.end() : position], line, "target")
            elif text.startswith("((", position):
                position = closing(text, position)
                yield Token(text[start:position], line)
            elif operator := _OPERATOR.match(text, position):
                yield Token(operator[0], line, "operator")
                position = operator.end()
                while operator[0] == "\n" and here_documents:
                    position = _after_line(text, position, here_documents.pop(0))
            else:
                position = _word_end(text, position)
                yield Token(text[start:position], line)
        except InputError as error:
            raise InputError(f"at line {line}, {error}") from None
        line += text.count("\n", start, position)


def closing(text: str, start: int) -> int:
    """The position after the quote or bracket that closes the one at `start`."""
    opener = text[start]
    nested = {"(": "'\"`(", "{": "'\"`"}.get(opener, "")  # bash counts no braces within ${...}
    position = start + 1
    while position < len(text):
        character = text[position]
        if character == _CLOSERS[opener]:
            return position + 1
        if opener == "'":
            position += 1
        elif text.startswith(("$(", "${"), position):
            position = closing(text, position + 1)
        elif opener == "(" and (here_document := _HERE_DOCUMENT.match(text, position)):
            position = _after_line(text, here_document.end(), here_document[1])
        elif character in nested:
            position = closing(text, position)
        else:
            position += 2 if character == "\\" else 1
    raise InputError(f"a {opener} is never closed. Close it.")


def _word_end(text: str, position: int) -> int:
    while True:
        if _BROKEN_BACKSLASH.match(text, position):
            raise InputError("a space follows the backslash, so bash ends the command there. Remove all after it.")
        if ordinary := _ORDINARY.match(text, position):
            position = ordinary.end()
        elif opener := _OPENER.match(text, position):
            position = closing(text, opener.end() - 1)
        else:
            return position


def _after_line(text: str, position: int, content: str) -> int:
    found = re.compile(rf"^\t*{re.escape(content)}$\n?", re.MULTILINE).search(text, position)
    return found.end() if found else len(text)
