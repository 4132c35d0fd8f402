"""The structure of a shell script. `&&`, `||`, `!` and `case` all come out as an `If`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from moe_autotune.core.errors import InputError
from moe_autotune.readers.launch.script.tokens import Token, tokenize
from moe_autotune.readers.launch.serve_command import Usage

DECLARERS = ("export", "declare", "typeset", "local", "readonly")
_CLOSING_WORDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*(?:\[[^=]*\])?)(\+?)=(.*)", re.DOTALL)
ASK_LOG = "give the server's log, or the serve command alone."


class Assignment(NamedTuple):
    name: str
    appends: bool
    value: str | list[str]  # a list for an array


class Command(NamedTuple):
    words: list[str | Assignment]  # only a declaration has assignments among them
    line: int = 0
    assignments: Sequence[Assignment] = ()


class Group(NamedTuple):
    body: list["Node"]
    is_subshell: bool = False


class If(NamedTuple):
    condition: "Node"
    then: "Node"
    otherwise: "Node" = True


class Loop(NamedTuple):
    condition: "Node"
    body: "Node"
    name: str = ""  # these two are a `for` loop's
    items: list[str] | None = None


class Function(NamedTuple):
    name: str
    body: "Node"


Node = Command | Group | If | Loop | Function | bool | None  # the last two only succeed, fail, or do either
WRITES = ":>"  # the program of a command that stands for redirections, and names their files


def parse_script(text: str, usage: Usage) -> Group:
    usage.spend(len(text))
    return _Parser(list(tokenize(text))).block("")


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self._pending = [Token("", tokens[-1].line if tokens else 1, "end"), *reversed(tokens)]

    def block(self, *ends: str) -> Group:
        """The commands before one of `ends`, which is left to be taken. The script's own end is ""."""
        body: list[Node] = []
        while self._is_before(*ends, gaps=("\n", ";")):
            node = self._pipeline()
            while self._peek() in ("&&", "||"):
                is_and = self._take() == "&&"
                node = If(node, self._pipeline(), False) if is_and else If(node, True, self._pipeline())
            body.append(Group([node], is_subshell=True) if self._takes("&") else node)
        return Group(body)

    def _pipeline(self) -> Node:
        self._skip("\n", "time")
        if self._takes("!"):
            return If(self._pipeline(), False, True)
        stages = [self._redirected()]
        while self._takes("|", "|&"):
            stages.append(self._redirected())
        return stages[0] if len(stages) == 1 else Group([Group([stage], is_subshell=True) for stage in stages])

    def _redirected(self) -> Node:
        self._skip("\n")
        targets: list[str | Assignment] = []
        node = self._command(targets)
        while self._is_at("target"):
            targets.append(self._take())
        return Group([Command([WRITES, *targets]), node]) if targets else node

    def _command(self, targets: list[str | Assignment]) -> Node:
        if self._peek() in ("(", "{"):
            end = ")" if self._take() == "(" else "}"
            return Group(self._enclosed(end).body, is_subshell=end == ")")
        if self._takes("if"):
            return self._if()
        if self._peek() in ("while", "until"):
            goes_on = self._take() == "while"
            return Loop(If(self._enclosed("do"), goes_on, not goes_on), self._enclosed("done"))
        if self._takes("for"):
            return self._for()
        if self._takes("case"):
            return self._case("".join(self._listed("in")))
        has_brackets = [token.text for token in self._pending[-3:-1]] == [")", "("] and "=" not in self._peek()
        if has_brackets or self._takes("function"):
            name = self._take()
            if self._peek() == "(":
                self._listed(")")
            return Function(name, self._redirected())
        return self._simple(targets)

    def _simple(self, targets: list[str | Assignment]) -> Command:
        line = self._pending[-1].line
        if self._peek() == "[[":  # inside it, operators are words
            return Command([*self._listed("]]"), "]]"], line)
        words: list[str | Assignment] = []
        own: list[Assignment] = []
        while self._is_at("word", "target") and (words or self._peek() not in _CLOSING_WORDS):
            if self._is_at("target"):
                targets.append(self._take())
            elif (parts := _ASSIGNMENT.fullmatch(word := self._take())) and (not words or words[0] in DECLARERS):
                value = self._listed(")") if not parts[3] and self._takes("(") else parts[3]
                (words or own).append(Assignment(parts[1], bool(parts[2]), value))
            else:
                words.append(word)
        if not (words or own or targets):
            raise InputError(f"at line {line}, we cannot read {self._peek() or 'the end'!r}. Mend it, or {ASK_LOG}")
        return Command(words, line, own)

    def _if(self) -> If:
        condition, then = self._enclosed("then"), self.block("elif", "else", "fi")
        if (end := self._take()) == "elif":
            return If(condition, then, self._if())
        return If(condition, then, self._enclosed("fi") if end == "else" else True)

    def _for(self) -> Loop:
        name, *rest = [word for word in self._listed("do") if word != ";"] or [""]
        if name.startswith("(("):  # as in C, which we do not count through
            return Loop(Command([name]), self._enclosed("done"))
        return Loop(None, self._enclosed("done"), name, rest[1:] if rest else ['"$@"'])

    def _case(self, subject: str) -> Node:
        if self._skip("\n", ";;") == "esac":
            return bool(self._take())
        matches: Node = False
        for pattern in (word for word in self._listed(")") if word not in ("(", "|")):
            matches = If(matches, True, Command(["[[", subject, "==", pattern, "]]"]))
        return If(matches, self.block(";;", "esac"), self._case(subject))

    def _enclosed(self, end: str) -> Group:
        body = self.block(end)
        self._take()
        return body

    def _listed(self, end: str) -> list[str]:
        """The tokens up to `end`, which is taken too."""
        words = []
        while self._is_before(end):
            words.append(">" if self._is_at("target") and self._take() else self._take())
        self._take()
        return words

    def _is_before(self, *ends: str, gaps: Sequence[str] = ("\n",)) -> bool:
        if self._skip(*gaps) not in ends and self._is_at("end"):
            raise InputError(f"`{ends[-1]}` is missing after line {self._pending[-1].line}. Add it.")
        return self._peek() not in ends

    def _is_at(self, *kinds: str) -> bool:
        return self._pending[-1].kind in kinds

    def _peek(self) -> str:
        return self._pending[-1].text

    def _take(self) -> str:
        return "" if self._is_at("end") else self._pending.pop().text

    def _takes(self, *texts: str) -> bool:
        return self._peek() in texts and bool(self._take())

    def _skip(self, *texts: str) -> str:
        """Returns what comes after them."""
        while self._takes(*texts):
            pass
        return self._peek()
