"""The structure of a shell script, as far as it decides which commands run and with which variables."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from moe_autotune.core.errors import InputError
from moe_autotune.readers.launch.script.tokens import Token, tokenize

_SEPARATORS = ("\n", ";", "&")
_CASE_ENDS = (";;", ";&", ";;&")


@dataclass(frozen=True)
class Array:
    """`NAME=(...)` or `NAME+=(...)`."""

    target: str  # up to the bracket
    items: list[str]


@dataclass(frozen=True)
class Command:
    words: list[str | Array]
    line: int


@dataclass(frozen=True)
class Chain:
    """Two commands with `&&` or `||` between them."""

    left: "Node"
    operator: str
    right: "Node"


@dataclass(frozen=True)
class Group:
    body: list["Node"]
    is_subshell: bool = False


@dataclass(frozen=True)
class If:
    """Also a `while` loop, whose body is followed once."""

    condition: Group
    then: Group
    otherwise: "Node"


@dataclass(frozen=True)
class For:
    name: str
    items: list[str]
    body: Group


@dataclass(frozen=True)
class Case:
    subject: str
    branches: list[tuple[list[str], Group]]  # each after its patterns


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


Node = Command | Chain | Group | If | For | Case | Function


def parse_script(text: str) -> Group:
    return _Parser(list(tokenize(text))).block()


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self._pending = tokens[::-1]
        self._line = 1

    def block(self, *ends: str) -> Group:
        """The commands before one of `ends`, which is left to be taken; without any, all of them."""
        body = []
        self._skip(*_SEPARATORS)
        while self._peek() not in (ends or ("",)):
            if not self._pending:
                raise InputError(f"`{ends[-1]}` is missing after line {self._line}. Add it.")
            body.append(self._chain())
            self._skip(*_SEPARATORS)
        return Group(body)

    def _chain(self) -> Node:
        node = self._pipeline()
        while self._peek() in ("&&", "||"):
            operator = self._take()
            self._skip("\n")
            node = Chain(node, operator, self._pipeline())
        return node

    def _pipeline(self) -> Node:
        stages = [self._command()]
        while self._peek() in ("|", "|&"):
            self._skip("|", "|&", "\n")
            stages.append(self._command())
        return stages[0] if len(stages) == 1 else Group(stages, is_subshell=True)

    def _command(self) -> Node:
        compound: dict[str, Callable[[], Node]] = {
            "(": self._subshell,
            "{": lambda: self._enclosed("}"),
            "if": self._if,
            "while": self._while,
            "until": self._until,
            "for": self._for,
            "case": self._case,
            "function": lambda: self._function(self._take()),
        }
        if parse := compound.get(self._peek()):
            self._take()
            return parse()
        if [token.text for token in self._pending[-3:-1]] == [")", "("] and "=" not in self._peek():
            return self._function(self._take())
        return self._simple()

    def _simple(self) -> Command:
        words: list[str | Array] = []
        line = self._pending[-1].line if self._pending else self._line
        if self._peek() == "[[":  # inside it, operators are words
            while self._peek() not in ("]]", ""):
                words.append(self._take())
        while self._has_word():
            word = self._take()
            is_array = word.endswith("=") and self._peek() == "(" and self._pending[-1].is_attached
            words.append(Array(word, self._listed(")")[1:]) if is_array else word)
        if not words:
            raise InputError(f"at line {line}, a command is missing before {self._peek() or 'the end'!r}. Mend it.")
        return Command(words, line)

    def _subshell(self) -> Group:
        return Group(self._enclosed(")").body, is_subshell=True)

    def _if(self) -> If:
        condition = self._enclosed("then")
        then = self.block("elif", "else", "fi")
        end = self._take()
        if end == "elif":
            return If(condition, then, self._if())
        return If(condition, then, self._enclosed("fi") if end == "else" else Group([]))

    def _while(self) -> If:
        return If(self._enclosed("do"), self._enclosed("done"), Group([]))

    def _until(self) -> If:
        return If(self._enclosed("do"), Group([]), self._enclosed("done"))

    def _for(self) -> For:
        name, *rest = self._listed("do") or [""]
        items = [item for item in rest if item != ";"]
        if name.startswith("(("):  # as in C, which we do not count through
            counter = re.search(r"\w+", name)
            return For(counter[0] if counter else "", ["$(...)"], self._enclosed("done"))
        return For(name, items[1:] if items else ['"$@"'], self._enclosed("done"))

    def _case(self) -> Case:
        subject = "".join(self._listed("in"))
        branches = []
        self._skip("\n")
        while self._peek() != "esac":
            patterns = [word for word in self._listed(")") if word not in ("(", "|")]
            branches.append((patterns, self.block(*_CASE_ENDS, "esac")))
            self._skip(*_CASE_ENDS, "\n")
        self._take()
        return Case(subject, branches)

    def _function(self, name: str) -> Function:
        if self._peek() == "(":
            self._listed(")")
        self._skip("\n")
        return Function(name, self._command())

    def _enclosed(self, end: str) -> Group:
        body = self.block(end)
        self._take()
        return body

    def _listed(self, end: str) -> list[str]:
        """The tokens up to `end`, which is taken too."""
        words = []
        while (word := self._take()) != end:
            if not word:
                raise InputError(f"`{end}` is missing after line {self._line}. Add it.")
            if word != "\n":
                words.append(word)
        return words

    def _has_word(self) -> bool:
        return bool(self._pending) and not self._pending[-1].is_operator

    def _peek(self) -> str:
        return self._pending[-1].text if self._pending else ""

    def _take(self) -> str:
        if not self._pending:
            return ""
        token = self._pending.pop()
        self._line = token.line
        return token.text

    def _skip(self, *texts: str) -> None:
        while self._peek() in texts:
            self._take()
