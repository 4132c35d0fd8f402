"""Expands a shell's words. What only running the script would tell stays in them, as `${NAME}` or `$(...)`."""

import ast
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.readers.launch.script.tokens import closing

MAX_EXPANDED_CHARACTERS = 2**20
UNKNOWN_OUTPUT = "$(...)"
UNKNOWN = re.compile(r"\$\{(\w+)(\[@\])?\}|\$\(\.\.\.\)|\$\((\w+)\)")

_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?!$]")
_PARAMETER = re.compile(r"([A-Za-z_]\w*|\d+|[@*#])(\[[@*]\])?(?:(:?)([-=?+])(.*))?", re.DOTALL)
_OWN_FOLDER = re.compile(r"dirname[ -]+[\"']?\$\{?(0|BASH_SOURCE)")
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}

Value = str | list[str]


def unknown(name: str) -> str:
    return "${" + name + "}"


@dataclass
class UsedVariables:
    """What the expansions of one file have used, over all its functions and inner shells."""

    names: set[str] = field(default_factory=set)
    characters: int = 0

    def spend(self, characters: int) -> None:
        self.characters += characters + 10  # an empty word takes time too
        if self.characters > MAX_EXPANDED_CHARACTERS:
            raise InputError(
                f"it expands to over {MAX_EXPANDED_CHARACTERS:,} characters. Give the serve command alone."
            )


@dataclass(frozen=True)
class _Piece:
    text: str
    splits: bool = False  # at its spaces
    starts_word: bool = False


@dataclass
class Expander:
    variables: dict[str, Value]
    usage: UsedVariables
    arguments: list[str] = field(default_factory=list)  # $1 and on
    folder: str = UNKNOWN_OUTPUT  # the script's own
    has_unread_file: bool = False  # which may have set any variable

    def words(self, raw: str) -> list[str]:
        """What one word of the script becomes: none, one or several."""
        words: list[str] = []
        is_open = False
        for piece in self._pieces(raw, is_quoted=False):
            parts = re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]
            for index, part in enumerate(parts):
                is_open = is_open and not (index or piece.starts_word)
                if is_open:
                    words[-1] += part
                elif part or not piece.splits:
                    words.append(part)
                    is_open = True
        return words

    def text(self, raw: str) -> str:
        """A word that is not split, such as an assignment's value."""
        return "".join(" " * piece.starts_word + piece.text for piece in self._pieces(raw, is_quoted=False))

    def _pieces(self, raw: str, *, is_quoted: bool) -> Iterator[_Piece]:
        self.usage.spend(len(raw))
        position = 0
        while position < len(raw):
            start, character = position, raw[position]
            if character == "\\":
                position += 2
                yield _escaped(raw[start + 1 : position], is_quoted)
            elif character == "'" and not is_quoted:
                position = closing(raw, start)
                yield _Piece(raw[start + 1 : position - 1])
            elif character == '"':
                position = closing(raw, start)
                inner = raw[start + 1 : position - 1]
                yield from self._pieces(inner, is_quoted=True) if inner else [_Piece("")]
            elif character == "`":
                position = closing(raw, start)
                yield _Piece(self._output(raw[start + 1 : position - 1]))
            elif raw.startswith("$(", start):
                position = closing(raw, start + 1)
                yield _Piece(self._output(raw[start + 2 : position - 1]))
            elif raw.startswith("${", start):
                position = closing(raw, start + 1)
                yield from self._parameter(raw[start + 2 : position - 1], is_quoted)
            elif character == "$" and (name := _NAME.match(raw, start + 1)):
                position = name.end()
                yield from self._parameter(name[0], is_quoted)
            else:
                position += 1
                is_dollar_quote = raw.startswith("$'", start) and not is_quoted
                # A space outside quotes is in a default, as in ${FLAGS:--tp 2}.
                yield _Piece("" if is_dollar_quote else character, splits=not is_quoted)

    def _parameter(self, inner: str, is_quoted: bool) -> Iterator[_Piece]:
        if not (parts := _PARAMETER.fullmatch(inner)):  # such as ${MODEL##*/}
            yield _Piece(UNKNOWN_OUTPUT)
            return
        name, subscript, colon, action, alternative = parts.groups()
        value = self._lookup(name)
        if value is None and self.has_unread_file and name.isidentifier() and action in ("-", "="):
            value = unknown(name)  # its default is no longer a fact
        is_set = bool(value) if colon else value is not None
        if action == "=" and not is_set:
            value = self.variables[name] = self.text(alternative)
        elif action == ("+" if is_set else "-"):
            yield from self._pieces(alternative, is_quoted=is_quoted)
            return
        elif action == "+":
            value = ""
        elif value is None:
            value = unknown(name + "[@]" if subscript else name)
        items = [value] if isinstance(value, str) else value
        if "*" in (name, (subscript or "").strip("[]")):
            items = [" ".join(items)]
        elif name != "@" and not subscript:
            items = items[:1]
        for index, item in enumerate(items):
            self.usage.spend(len(item))
            yield _Piece(item, splits=not is_quoted, starts_word=index > 0)

    def _lookup(self, name: str) -> Value | None:
        self.usage.names.add(name)
        if name in ("@", "*"):
            return self.arguments
        if name == "#":
            return str(len(self.arguments))
        if name.isdigit():
            numbered = {str(number): word for number, word in enumerate(self.arguments, 1)}
            return numbered.get(name)
        return self.variables.get(name)

    def _output(self, command: str) -> str:
        """The few substitutions that need nothing run."""
        if command.startswith("(") and command.endswith(")"):
            return self._sum(self.text(command))
        if command.strip() == "pwd":
            return self.text("$PWD")
        return self.folder if _OWN_FOLDER.search(command) and ".." not in command else UNKNOWN_OUTPUT

    def _sum(self, expression: str) -> str:
        expression = re.sub(r"[A-Za-z_]\w*", lambda name: str(self._lookup(name[0])), expression)
        if not re.fullmatch(r"[\d\s()+*/-]{1,200}", expression):
            return UNKNOWN_OUTPUT
        try:
            return str(_evaluate(ast.parse(expression, mode="eval").body))
        except (SyntaxError, LookupError, AttributeError, ZeroDivisionError):
            return UNKNOWN_OUTPUT


def _evaluate(node: Any) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    return _ARITHMETIC[type(node.op)](_evaluate(node.left), _evaluate(node.right))


def _escaped(character: str, is_quoted: bool) -> _Piece:
    if character == "\n":
        return _Piece("", splits=True)
    keeps_backslash = is_quoted and character not in '$`"\\'
    return _Piece("\\" + character if keeps_backslash else character)
