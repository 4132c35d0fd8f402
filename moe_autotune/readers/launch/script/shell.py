"""Follows a shell script's variables, functions and branches to the commands that start a server."""

import fnmatch
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from moe_autotune.core.values import printable
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.launch.command_line import find_launcher, plain_typography
from moe_autotune.readers.launch.prefix import inherited_names, mounted_folders, reaching_variables
from moe_autotune.readers.launch.script import syntax
from moe_autotune.readers.launch.script.conditions import TEST_PROGRAMS, is_question, negated, outcome
from moe_autotune.readers.launch.script.setup import (
    Steps,
    assigned_unseen,
    assignment_step,
    is_repeatable,
    is_setup,
    spelled,
    with_step,
)
from moe_autotune.readers.launch.script.words import UNKNOWN, UNKNOWN_OUTPUT, Expander, UsedVariables, Value, unknown
from moe_autotune.readers.launch.serve_command import FoundCommands, Mounts, ServeCommand
from moe_autotune.readers.launch.wrappers import InnerScript, inner_script, script_file

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARERS = ("export", "declare", "typeset", "local", "readonly")
# These may name a server without starting it.
_BYSTANDERS = ("echo", "printf", "logger", "grep", "pgrep", "pkill", "killall", "sed", "awk", "trap", "pip", ":")
_NOTHING = syntax.Group([])
_ENVIRONMENT_SCRIPT = re.compile(r"(activate|conda\.sh|bashrc|profile)$")


@dataclass
class Shell:
    """One shell's state. A variable that was set by a branch that may not run has an unknown value."""

    findings: FoundCommands
    usage: UsedVariables
    pinned: Mapping[str, str]  # the user's values, which no assignment changes
    mounts: Mounts = field(default_factory=Mounts)
    names: tuple[str, ...] = ()  # the container's
    folder: str = UNKNOWN_OUTPUT
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    functions: dict[str, syntax.Node] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    shadowed: dict[str, Value | None] = field(default_factory=dict)  # by the running function's `local`
    has_returned: bool | None = False
    has_exited: bool = False  # we read on, since it may be for want of an argument that the user gives us
    exports_all: bool = False
    has_unread_file: bool = False  # of variables
    line: int = 0
    is_inner: bool = False  # its lines are not those of the user's file
    steps: Steps = ()  # that have prepared it so far
    inherited: frozenset[str] | None = None  # these two are a `Launch`'s, for whatever it starts
    folders: Mapping[str, Path] | None = None

    def read(self, script: str) -> None:
        self.usage.spend(len(script))
        self.variables |= self.pinned
        self._follow(syntax.parse_script(_as_typed(script)))

    def start(self, words: list[str], assigned: Mapping[str, str], assignments: Sequence[str] = ()) -> None:
        """Follow a program's start, with these variables beside the exported ones. `assignments` spells them."""
        variables = {name: value for name, value in self.variables.items() if name in self.exported}
        environment = {name: value for name, value in (variables | dict(assigned)).items() if isinstance(value, str)}
        if inner := inner_script(words) or script_file(words, self.mounts):
            self._inner(inner, environment).read(inner.text)
        elif launcher := find_launcher(words):
            arguments = words[launcher.end :]
            if not arguments or {"--help", "-h"} & set(arguments) or {"pull", "tag"} & set(words[: launcher.end]):
                return
            environment = reaching_variables(words[: launcher.end], environment)
            if any(word.startswith("--env-file") for word in words[: launcher.end]):
                self.findings.unread.append("--env-file")
            names = self.names or (str(self.line),)
            prefix = [*assignments, *words[words[0] == "exec" : launcher.end]]
            inherited, folders = self._beyond(prefix)
            launch = Launch(
                program=launcher.program,
                arguments=(),
                prefix=tuple(prefix),
                setup=self.steps if is_repeatable([*prefix, *arguments]) else None,
                exported={name: value for name, value in variables.items() if isinstance(value, str)},
                variables=environment,
                inherited=inherited,
                mounts=folders,
            )
            command = ServeCommand([*launcher.program, *arguments], names, self.mounts, launch)
            self.findings.commands.append(command)

    def _beyond(self, prefix: Sequence[str]) -> tuple[frozenset[str] | None, Mapping[str, Path] | None]:
        """`inherited` and `folders` for what those words start."""
        inherited, folders = inherited_names(prefix), mounted_folders(prefix)
        return self.inherited if inherited is None else inherited, self.folders if folders is None else folders

    def _follow(self, node: syntax.Node) -> bool | None:
        """Whether it succeeds, or None if only running it would tell."""
        self.usage.spend(len(self.variables) // 10)
        match node:
            case syntax.Command():
                return self._command(node)
            case syntax.Chain():
                return self._chain(node)
            case syntax.Group():
                shell = self._copy() if node.is_subshell else self
                return shell._sequence(node.body)
            case syntax.If():
                self._branch(self._follow(node.condition), node.then, node.otherwise)
            case syntax.For():
                self._for(node)
            case syntax.Case():
                self._case(node)
            case syntax.Function():
                self.functions[node.name] = node.body
        return None

    def _sequence(self, nodes: list[syntax.Node]) -> bool | None:
        result = None
        for index, node in enumerate(nodes):
            if self.has_returned is None:
                self.has_returned = False
                self._follow_any([syntax.Group(nodes[index:]), _NOTHING])
                self.has_returned = None
            if self.has_returned is not False:
                return None
            result = self._follow(node)
        return result

    def _chain(self, chain: syntax.Chain) -> bool | None:
        left = self._follow(chain.left)
        if left is None and not is_question(chain.left, self.functions):
            left = True  # as in `cd DIR && export NAME=VALUE`
        goes_on = left if chain.operator == "&&" else negated(left)
        if goes_on is None:
            self._branch(None, chain.right, _NOTHING)
            return None
        return self._follow(chain.right) if goes_on else left

    def _branch(self, condition: bool | None, then: syntax.Node, otherwise: syntax.Node) -> None:
        if condition is None:
            self._follow_any([then, otherwise])
        else:
            self._follow(then if condition else otherwise)

    def _for(self, loop: syntax.For) -> None:
        for item in self._words(loop.items):
            self._assign(loop.name, item)
            self._step(assignment_step(loop.name, self.variables[loop.name]))
            self._branch(None if UNKNOWN.search(item) else True, loop.body, _NOTHING)

    def _case(self, case: syntax.Case) -> None:
        subject = self._expander().text(case.subject)
        if UNKNOWN.search(subject):
            self._follow_any([*(body for _, body in case.branches), _NOTHING])
            return
        for patterns, body in case.branches:
            if any(map(partial(fnmatch.fnmatchcase, subject), self._words(patterns))):
                self._follow(body)
                return

    def _follow_any(self, branches: list[syntax.Node]) -> None:
        """One of them runs, and we cannot tell which."""
        shells = [self._copy() for _ in branches]
        for shell, branch in zip(shells, branches, strict=True):
            shell.has_exited = False
            shell._follow(branch)
        shells = [shell for shell in shells if not shell.has_exited] or shells
        for shell in shells:
            self.exported |= shell.exported
            self.functions |= shell.functions
            self.has_unread_file |= shell.has_unread_file
        self.steps = shells[0].steps if all(shell.steps == shells[0].steps for shell in shells) else None
        returns = {shell.has_returned for shell in shells}
        self.has_returned = returns.pop() if len(returns) == 1 else None
        for name in {name: None for shell in shells for name in shell.variables}:
            values = [shell.variables.get(name) for shell in shells]
            first = values[0]
            if first is not None and values.count(first) == len(values):
                self.variables[name] = first
            else:
                self.variables[name] = unknown(name + "[@]" if any(map(_holds_flags, values)) else name)

    def _command(self, command: syntax.Command) -> bool | None:
        self.line = self.line if self.is_inner else command.line
        words = list(command.words)
        if words[0] == "!" and words[1:]:
            return negated(self._command(replace(command, words=words[1:])))
        if words[0] in _DECLARERS:
            self._declare(words)
            return None
        assignments = []
        while words and (isinstance(words[0], syntax.Array) or _ASSIGNMENT.fullmatch(words[0])):
            assignments.append(words.pop(0))
        raw = [word for word in words if isinstance(word, str)]
        expanded = [*map(self._expander().text, raw)] if raw[:1] == ["[["] else self._words(raw)
        shell = replace(self._copy(), steps=()) if expanded else self
        names = [shell._assignment(word) for word in assignments]
        assigned = {name: str(shell.variables[name]) for name in names}
        if not expanded:
            return True
        if shell.steps is None:
            self.steps = None
        return self._program(expanded, assigned, [step[0] for step in shell.steps or ()])

    def _program(self, words: list[str], assigned: dict[str, str], assignments: list[str]) -> bool | None:
        program, *arguments = words
        steps = self.steps
        if program in TEST_PROGRAMS:
            has_file = arguments[:1] in (["-f"], ["-e"], ["-r"]) and self.mounts.has("".join(arguments[1:2]))
            if has_file and len(arguments) <= 3:
                return True
            return outcome(arguments, self.variables)
        self.has_exited |= program == "exit"
        if (names := assigned_unseen(words)) or program in ("break", "continue"):
            self._read_input(names)
        if program in ("true", "false", "getopts"):
            return None if program == "getopts" and self.arguments else program == "true"
        builtins: dict[str, Callable[[list[str]], None]] = {
            "eval": self._eval,
            "source": self._source,
            ".": self._source,
            "set": self._set,
            "unset": self._unset,
            "shift": self._shift,
            "read": self._read_input,
            "return": self._return,
        }
        if program in self.functions:
            self._call(self.functions[program], arguments, assigned, assignments)
            return None
        if program in builtins:
            builtins[program](arguments)
        elif program not in _BYSTANDERS:
            self.start(words, assigned, assignments)
        if is_setup(words):
            self.steps = with_step(steps, words)  # in the place of the steps inside it
        return None

    def _call(self, body: syntax.Node, arguments: list[str], assigned: dict[str, str], assignments: list[str]) -> None:
        shell = self._copy() if assigned else self
        if assignments:
            shell._step(["export", *assignments])
        shell.variables |= assigned
        shell.exported |= set(assigned)
        outer = shell.arguments, shell.shadowed
        shell.arguments, shell.shadowed = arguments, {}
        shell._follow(body)
        for name, value in shell.shadowed.items():
            shell.variables.pop(name, None)
            if value is not None:
                shell.variables[name] = value
            shell._step(assignment_step(name, value))
        shell.arguments, shell.shadowed = outer
        shell.has_returned = False

    def _return(self, arguments: list[str]) -> None:
        self.has_returned = True

    def _eval(self, arguments: list[str]) -> None:
        self.has_unread_file |= is_setup(["eval", *arguments])
        self._read_inside(" ".join(arguments))

    def _source(self, arguments: list[str]) -> None:
        name = "".join(arguments[:1])
        if _ENVIRONMENT_SCRIPT.search(name):
            return
        if (text := self.mounts.text(name)) is None:
            self.findings.unread.append(f"source {printable(name)}")
            self.has_unread_file = True
        else:
            self._read_inside(text)

    def _set(self, arguments: list[str]) -> None:
        if arguments[:1] == ["--"]:
            self.arguments = arguments[1:]
        for word in arguments:
            if re.fullmatch(r"[-+][a-z]*a[a-z]*", word):
                self.exports_all = word.startswith("-")
                self._step(["set", f"{word[0]}a"])

    def _unset(self, names: list[str]) -> None:
        for name in set(names) - set(self.pinned):
            self.variables.pop(name, None)

    def _shift(self, arguments: list[str]) -> None:
        count = "".join(arguments)
        self.arguments = self.arguments[int(count) if re.fullmatch("[0-9]{1,3}", count) else 1 :]

    def _read_input(self, arguments: list[str]) -> None:
        for name in filter(str.isidentifier, arguments):
            self._assign(name, unknown(name))
        self.steps = None

    def _declare(self, words: list[str | syntax.Array]) -> None:
        exports = words[0] == "export" or any(re.fullmatch(r"-[a-z]*x[a-z]*", str(word)) for word in words)
        for word in words[1:]:
            count = len(self.steps or ())
            if words[0] == "local":
                target = word.target if isinstance(word, syntax.Array) else word
                name = target.partition("=")[0]
                self.shadowed.setdefault(name, self.variables.get(name))
            if isinstance(word, syntax.Array) or _ASSIGNMENT.fullmatch(word):
                names = [self._assignment(word)]
            else:  # as in `export "NAME=VALUE"` and `export NAME`
                names = [self._declared(text, exports=exports) for text in self._words([word])]
            self.exported |= set(names if exports else ())
            if exports and self.steps:
                self.steps = (*self.steps[:count], *(("export", *step) for step in self.steps[count:]))

    def _declared(self, text: str, *, exports: bool) -> str:
        name, equals, value = text.partition("=")
        if equals:
            self._assign(name, value)
        elif UNKNOWN.search(name):
            self.findings.unread.append(f"export {printable(name)}")
            self.has_unread_file = True
        if equals and name in self.pinned:
            self._step(assignment_step(name, self.pinned[name]))
        elif equals or (exports and not name.startswith("-")):
            self._step([text] if exports or not equals else assignment_step(name, value))
        return name

    def _assignment(self, word: str | syntax.Array) -> str:
        """Carry it out, and return the variable's name."""
        if isinstance(word, syntax.Array):
            name = word.target.rstrip("+=")
            earlier = self.variables.get(name, []) if word.target.endswith("+=") else []
            self._assign(name, [*_as_list(earlier), *self._words(word.items)])
            self._step(assignment_step(name, self.variables[name]))
            return name
        target, _, raw = word.partition("=")
        name = target.removesuffix("+")
        start = " ".join(_as_list(self.variables.get(name, ""))) if target.endswith("+") else ""
        value = start + self._expander().text(raw)
        # No name of its own says what is missing, so the user is asked for this one.
        is_nameless = re.fullmatch(r"\S*(\$\(\.\.\.\)|\$\{\d+\})\S*", value[:300])
        self._assign(name, unknown(name) if is_nameless else value)
        is_pinned = name in self.pinned
        self._step(assignment_step(name, self.pinned[name]) if is_pinned else spelled(word, [f"{name}={value}"]))
        return name

    def _step(self, words: Sequence[str]) -> None:
        self.usage.spend(len(self.steps or ()) // 100)
        self.steps = with_step(self.steps, words)

    def _assign(self, name: str, value: Value) -> None:
        self.usage.spend(len(value) // 10)
        self.variables[name] = self.pinned.get(name, value)
        if self.exports_all:
            self.exported.add(name)

    def _read_inside(self, script: str) -> None:
        was_inner, self.is_inner = self.is_inner, True
        self.read(script)
        self.is_inner, self.has_returned = was_inner, False

    def _words(self, raw_words: Sequence[str]) -> list[str]:
        expander = self._expander()
        return [word for raw in raw_words for word in spelled(raw, expander.words(raw))]

    def _expander(self) -> Expander:
        return Expander(self.variables, self.usage, self.arguments, self.folder, self.has_unread_file)

    def _copy(self) -> "Shell":
        return replace(
            self, variables=dict(self.variables), exported=set(self.exported), functions=dict(self.functions)
        )

    def _inner(self, script: InnerScript, environment: dict[str, str]) -> "Shell":
        variables: dict[str, Value] = dict(reaching_variables(script.wrapper, environment))
        shell = replace(self, variables=variables, exported=set(variables), functions={}, steps=None)
        shell.inherited, shell.folders = self._beyond(script.wrapper)
        return replace(shell, arguments=script.arguments, exports_all=False, is_inner=True)


def _as_typed(script: str) -> str:
    """A line from a web page, with its dashes and quotes made plain. In a script, they are in comments and messages."""
    is_from_page = not script.startswith("#!") and re.search(r"\s[\u2013\u2014][a-z]|\xa0|[\s=]\u2018\{", script)
    return plain_typography(script) if is_from_page else script


def _holds_flags(value: Value | None) -> bool:
    return isinstance(value, list) or bool(re.search(r"^-|\s|\[@\]", value or ""))


def _as_list(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else value
