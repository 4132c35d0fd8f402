"""Expands a shell's words. What only running the script would tell stays in them as a mark."""

import ast
import operator
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_autotune.readers.launch import marks
from moe_autotune.readers.launch.marks import is_known, may_hold_flags, unknown
from moe_autotune.readers.launch.quoting import spelled
from moe_autotune.readers.launch.script.state import FOLDER, SEPARATORS, State, Value
from moe_autotune.readers.launch.script.tokens import closing, tokenize
from moe_autotune.readers.launch.serve_command import Usage

_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?!$-])")
_ORDINARY = re.compile(r"""[^\\'"`$]+|.""")
_DOLLAR_QUOTE = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_PARAMETER = re.compile(r"([A-Za-z_]\w*|\d+|[@*#?!$-])(?:\[([@*0])\])?(?:(:?)([-=?+])(.*))?", re.DOTALL)
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv}


class _Piece(NamedTuple):
    text: str
    is_quoted: bool = True
    is_value: bool = False  # of an expansion
    starts_word: bool = False


@dataclass
class Expander:
    state: State
    usage: Usage

    def words(self, raw: Sequence[str], *, decides: bool = False) -> list[str]:
        """Each becomes none, one or several. Where they `decide` a branch, an unset variable is empty."""
        return [word for each in raw for word in spelled(each, self._words(each, decides=decides))]

    def _words(self, raw: str, *, decides: bool) -> list[str]:
        pieces = list(self._pieces(raw))
        if _BRACES.search("".join(each.text for each in pieces if not (each.is_quoted or each.is_value))):
            return [unknown(holds_flags=True)]
        words: list[str] = []
        is_open = False
        for piece in pieces:
            text = marks.emptied(piece.text) if decides else piece.text
            for index, part in enumerate([text] if piece.is_quoted else self._fields(text, is_value=piece.is_value)):
                is_open = is_open and not (index or piece.starts_word)
                if is_open:
                    words[-1] += part
                elif part or piece.is_quoted:
                    words.append(part)
                    is_open = True
        return words

    def text(self, raw: str, *, is_quoted: bool = False, escape: Callable[[str], str] = str) -> str:
        """A word that is not split, such as an assignment's value. `escape` is for its quoted parts."""
        pieces = self._pieces(raw, is_quoted)
        return "".join(" " * each.starts_word + (escape(each.text) if each.is_quoted else each.text) for each in pieces)

    def _fields(self, text: str, *, is_value: bool) -> list[str]:
        """We split only where IFS is the default or makes no difference, and match no names of files."""
        separators = self.state.text("IFS") if is_value else SEPARATORS
        if separators != SEPARATORS and text and (not is_known(separators) or set(text) & {*separators, *SEPARATORS}):
            text = unknown(holds_flags=may_hold_flags(text))
        text = marks.MARK.sub(lambda mark: mark[0] + marks.UNCOUNTED, re.sub(r"[*?]", unknown(), text))
        return re.split(r"[ \t\n]+", text)

    def _pieces(self, raw: str, is_quoted: bool = False) -> Iterator[_Piece]:
        self.usage.spend(len(raw))
        end = 0
        while (start := end) < len(raw):
            if raw[start] == "\\":
                end += 2
                if (escaped := raw[start + 1 : end]) != "\n":
                    yield _Piece(raw[start:end] if is_quoted and escaped not in '$`"\\' else escaped)
            elif raw[start] == "'" and not is_quoted:
                end = closing(raw, start)
                yield _Piece(raw[start + 1 : end - 1])
            elif not is_quoted and (quote := _DOLLAR_QUOTE.match(raw, start)):
                end = quote.end()
                yield _Piece(re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], unknown()), quote[1]))
            elif raw[start] == '"':
                end = closing(raw, start)
                if not re.search(r"\$\{?@|\[@\]", raw[start:end]):  # an empty list makes no word
                    yield _Piece("")
                yield from self._pieces(raw[start + 1 : end - 1], is_quoted=True)
            elif raw.startswith(("`", "$(", "<(", ">("), start) and not (is_quoted and raw[start] in "<>"):
                opener = start + (raw[start] != "`")
                end = closing(raw, opener)
                yield _Piece(self._output(raw[opener + 1 : end - 1]), is_quoted, is_value=True)
            elif raw.startswith("${", start):
                end = closing(raw, start + 1)
                yield from self._parameter(raw[start + 2 : end - 1], is_quoted)
            elif name := _NAME.match(raw, start):
                end = name.end()
                yield from self._parameter(name[1], is_quoted)
            elif ordinary := _ORDINARY.match(raw, start):
                end = ordinary.end()
                is_exotic = raw.startswith(("$[",) if is_quoted else ("$[", '$"'), start)
                yield _Piece(unknown() if is_exotic else ordinary[0], is_quoted)

    def _parameter(self, inner: str, is_quoted: bool) -> Iterator[_Piece]:
        if not (parts := _PARAMETER.fullmatch(inner)):  # such as ${MODEL##*/}
            is_list = "@" in inner or any(may_hold_flags(self.state.value(each)) for each in re.findall(r"\w+", inner))
            yield _Piece(unknown(holds_flags=is_list), is_quoted)
            return
        name, subscript, colon, action, alternative = parts.groups()
        kind = name if name in "@*" else subscript
        value = self._lookup(name)
        is_whole = kind in ("@", "*")
        items = [value] if isinstance(value, str) else value or []
        items = items if is_whole else items[:1]
        is_open = not is_known("".join(items))
        is_set = marks.is_filled(" ".join(items)) if colon or is_open else bool(items)
        if action in ("-", "=", "+") and (is_set is None or (is_open and not colon)):
            items = [unknown(name, holds_flags=may_hold_flags(value) or may_hold_flags(self.text(alternative)))]
            if action == "=":
                self.state.forget(name)
        elif action == "=" and not is_set:
            self.state.assign(name, self.text(alternative, is_quoted=is_quoted))
            items = [self.state.text(name)]
        elif action == ("+" if is_set else "-"):
            if is_quoted:
                yield _Piece("")
            yield from (each._replace(is_value=True) for each in self._pieces(alternative, is_quoted))
            return
        elif action == "+":
            items = []
        elif not items and (value is None or not is_whole):
            items = [marks.unset(name, holds_flags=is_whole)]
        if kind == "*":
            items = [unknown(holds_flags=True) if self.state.text("IFS") != SEPARATORS else " ".join(items)]
        for index, item in enumerate(items):
            self.usage.spend(len(item))
            yield _Piece(item, is_quoted, is_value=True, starts_word=index > 0)

    def _lookup(self, name: str) -> Value | None:
        self.usage.names.add(name)
        self.usage.lacks_something |= not name.isidentifier() or self.state.value(name) is None
        if name == "0" or not (name == "#" or name.isdigit()):
            return self.state.value("@" if name == "*" else name)
        arguments = self.state.arguments[: None if name == "#" else int(name[:9])]
        if doubt := marks.uncounted(arguments):
            return doubt
        if name == "#":
            return str(len(arguments))
        return arguments[-1] if 0 < len(arguments) == int(name[:9]) else None

    def _output(self, command: str) -> str:
        """Sums, and the ways in which a script finds its own folder."""
        if command.startswith("(") and command.endswith(")"):
            return self._sum(self.text(command))
        match [token.text for token in tokenize(command) if token.kind != "target" and token.text != "--"]:
            case ["pwd"]:
                return self.state.text("PWD")
            case ["dirname", path] if is_known(path := self.text(path)):
                return posixpath.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")
            case ["realpath", path] | ["readlink", "-f", path] | ["cd", path, "&&" | ";", "pwd"]:
                path = posixpath.join(self.state.text(FOLDER), self.text(path))
                return posixpath.normpath(path) if is_known(path) and path.startswith("/") else unknown()
        return unknown()

    def _sum(self, expression: str) -> str:
        self.state.forget_targets(expression)
        if is_known(expression):
            expression = re.sub(r"[A-Za-z_]\w*", lambda name: f"({self.text(f'${name[0]}')})", expression)
        if (missing := marks.MARK.search(expression)) or len(re.findall(r"\d", expression)) > 18:  # it may overflow
            return unknown(missing[2] if missing else "")
        try:
            return str(_evaluate(ast.parse(expression.strip(), mode="eval").body))
        except (SyntaxError, LookupError, AttributeError, ArithmeticError, ValueError):
            return unknown()


def _evaluate(node: Any) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    return int(_ARITHMETIC[type(node.op).__name__](_evaluate(node.left), _evaluate(node.right)))
