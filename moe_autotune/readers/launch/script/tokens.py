"""Splits a shell script into words and operators. Words keep their quotes; redirections and comments are dropped."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from moe_autotune.core.errors import InputError

_GAP = re.compile(r"(?:[ \t]|\\[ \t]*(?:\n|\Z)|#[^\n]*)+")  # web pages put spaces after a backslash
_REDIRECTION = re.compile(r"(?:\d{0,3}(<<<|<<-?|>>|[<>]&|>\||[<>])|&>>?)(?!\()[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_ORDINARY = re.compile(r"""[^ \t\n;&|()<>'"`\\$]+""")
_OPENER = re.compile(r"""\$[({]|[<>]\(|['"`]""")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *['"]?([A-Z_]+)['"]?[^\n)]{0,200}\n""")
_CLOSERS = {"(": ")", "{": "}", "'": "'", '"': '"', "`": "`"}


@dataclass(frozen=True)
class Token:
    text: str
    line: int
    is_operator: bool = False
    is_attached: bool = False  # no space stands before it


def tokenize(text: str) -> Iterator[Token]:
    position, line = 0, 1
    here_documents: list[str] = []  # the words that end those which start after this line
    is_attached = False
    while position < len(text):
        start = position
        try:
            if gap := _GAP.match(text, position):
                position, is_attached = gap.end(), False
            elif redirection := _REDIRECTION.match(text, position):
                position = _word_end(text, redirection.end())
                if redirection[1] in ("<<", "<<-"):
                    here_documents.append(re.sub(r"""['"\\]""", "", text[redirection.end() : position]))
            elif text.startswith("((", position):
                position = closing(text, position)
                yield Token(text[start:position], line)
            elif operator := _OPERATOR.match(text, position):
                yield Token(operator[0], line, is_operator=True, is_attached=is_attached)
                position = operator.end()
                while operator[0] == "\n" and here_documents:
                    position = _after_line(text, position, here_documents.pop(0))
            else:
                position, is_attached = _word_end(text, position), True
                yield Token(text[start:position], line)
        except InputError as error:
            raise InputError(f"at line {line}, {error}") from None
        line += text.count("\n", start, position)


def closing(text: str, start: int) -> int:
    """The position after the quote or bracket that closes the one at `start`."""
    opener = text[start]
    position = start + 1
    while position < len(text):
        character = text[position]
        if character == _CLOSERS[opener]:
            return position + 1
        if opener == "'":
            position += 1
        elif character == "\\":
            position += 2
        elif text.startswith(("$(", "${"), position):
            position = closing(text, position + 1)
        elif opener == "(" and (here_document := _HERE_DOCUMENT.match(text, position)):
            position = _after_line(text, here_document.end(), here_document[1])
        elif opener in "({" and character in f"'\"`{opener}":
            position = closing(text, position)
        else:
            position += 1
    raise InputError(f"a {opener} is never closed. Close it.")


def _word_end(text: str, position: int) -> int:
    while position < len(text):
        if ordinary := _ORDINARY.match(text, position):
            position = ordinary.end()
        elif opener := _OPENER.match(text, position):
            position = closing(text, opener.end() - 1)
        elif text[position] == "$":
            position += 1
        elif text[position] == "\\":
            position += 2
        else:
            break
    return min(position, len(text))


def _after_line(text: str, position: int, content: str) -> int:
    found = re.compile(rf"^[ \t]*{re.escape(content)}[ \t]*$\n?", re.MULTILINE).search(text, position)
    return found.end() if found else len(text)
