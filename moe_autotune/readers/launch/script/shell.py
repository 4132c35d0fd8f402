"""Follows a script's commands, to those that start a server."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moe_autotune.core.errors import InputError
from moe_autotune.planning.launch import SETUP_PROGRAMS
from moe_autotune.readers.launch.marks import is_known, plain, uncounted, unknown
from moe_autotune.readers.launch.quoting import have_spellings
from moe_autotune.readers.launch.script import assignments
from moe_autotune.readers.launch.script.conditions import TEST_PROGRAMS, outcome
from moe_autotune.readers.launch.script.flow import Ends, Flow, ending
from moe_autotune.readers.launch.script.state import (
    ARGUMENTS,
    FOLDER,
    OPTIONS,
    SEPARATORS,
    State,
    Value,
    Variable,
    merged,
)
from moe_autotune.readers.launch.script.syntax import ASK_LOG, DECLARERS, WRITES, Command, Node, parse_script
from moe_autotune.readers.launch.script.words import Expander
from moe_autotune.readers.launch.serve_command import Site
from moe_autotune.readers.launch.starts import Findings, Script, Start

_BUILTINS = {*DECLARERS, *SETUP_PROGRAMS, "read", "set", "shift", "let"}
_ENVIRONMENT_HOOK = re.compile(r"\$\(\S*(conda|mamba)'? '?shell[. ]")


@dataclass(kw_only=True)
class Shell(Flow):
    findings: Findings
    pinned: Mapping[str, str]  # the user's values, which no assignment changes
    site: Site
    line: int = 0
    is_inner: bool = False  # its lines are not those of the user's file
    depth: int = 0  # of functions

    def read(self, script: Script) -> None:
        """As a new shell does."""
        start = script.start
        file_name, *arguments = start.words
        own: dict[str, Value] = {"0": file_name, "BASH_SOURCE": file_name, ARGUMENTS: arguments}
        own |= {"HOME": "~", "IFS": SEPARATORS, FOLDER: start.folder, "PWD": start.folder}
        variables = {name: Variable(value) for name, value in own.items()}
        variables |= {
            name: Variable(value, is_exported=True) for name, value in start.environment.items() if name != "IFS"
        }
        state = State(self.pinned, variables, steps=None if self.is_inner else (), is_open=start.is_open)
        self._returned(parse_script(script.text, self.usage), state)

    def start(self, start: Start) -> None:
        if script := self.findings.started(start, self.line):
            replace(self, site=script.start.site, is_tested=False, is_inner=True, depth=0).read(script)

    def command(self, command: Command, state: State) -> Ends:
        self.line = self.line if self.is_inner else command.line or self.line
        expander, raw = Expander(state, self.usage), [word for word in command.words if isinstance(word, str)]
        if raw and raw[0] in TEST_PROGRAMS:
            succeeds = outcome(raw, expander, lambda name: self.site.file(name, state.text(FOLDER)) is not None)
            return ending(state, succeeds)
        if raw and raw[0] in DECLARERS:
            if not assignments.declare(command.words, expander, self.depth):
                self._lose_track(state, f"{raw[0]} at line {self.line}")
            return ending(state, raw[0] == "export" or None)
        is_sum = bool(raw) and (raw[0] == "let" or raw[0].startswith("(("))
        expanded = [*map(expander.text, raw)] if is_sum else expander.words(raw)
        steps, key = [], -self.usage.characters  # unlike the depth, it differs within `A=1 eval ...`
        for assignment in command.assignments:
            name, value, step = assignments.evaluated(assignment, expander)
            if expanded:
                state.hide(name, key)
                steps += step
            else:
                state.add_step(step)
            state.assign(name, value, exports=bool(expanded))
        if not expanded:
            return ending(state, None if re.search(r"\$\(|`", str(command)) else True)
        return _restored(self._run(expanded, raw, steps, state), key)

    def _run(self, words: Sequence[str], raw: list[str], own: list[str], state: State) -> Ends:
        program, *arguments = words
        if program in state.functions:
            if own:
                state.add_step(["export", *own])
            return self._call(state.functions[program], arguments, state)
        steps, folder = state.steps, state.text(FOLDER)
        if program in ("return", "break", "continue"):
            kind = program if program == "return" else " ".join(words)
            self.jumps[kind] = merged(state, self.jumps.get(kind))
            return None, None
        if program in ("source", "."):
            ends = self._source(arguments, state)
        elif program == "eval":
            ends = self._eval(" ".join(arguments), raw, state)
        else:
            ends = ending(state, self._builtin(words, state))
        is_packaging = program.endswith(("conda", "mamba")) and "activate" not in words
        if program in (*SETUP_PROGRAMS, ":") and not is_packaging:
            for end in {id(end): end for end in ends if end}.values():
                end.steps = steps if program != "eval" or not is_known("".join(words)) else None
                end.add_step(words)  # in the place of the steps inside it
        elif program != "set":
            setup = state.steps if have_spellings([*own, *words]) else None
            self.start(Start(self.site, words, state.environment, folder, own, setup, state.is_open))
        is_last = (program == "exec" and arguments) or (program == "exit" and not self.passes_exits)
        return (None, None) if is_last else ends

    def _builtin(self, words: Sequence[str], state: State) -> bool | None:
        """Whether it succeeds. Any other program changes nothing in its shell."""
        program, *arguments = words
        names = arguments if program == "unset" else assignments.assigned_unseen(words)
        is_disguised = program in DECLARERS or (program in ("builtin", "command") and _BUILTINS & set(arguments[:1]))
        if is_disguised or not is_known("".join(names)) or not (arguments or is_known(program)):
            self._lose_track(state, f"line {self.line}")
        elif program == "unset":
            assignments.unset(arguments, state)
        elif names:
            state.forget(*filter(str.isidentifier, names))
            if program == "getopts" and len(arguments) == 2 and not state.arguments:
                return False
            state.steps = None
        elif program == "let" or program.startswith("(("):
            state.forget_targets(" ".join(words))
            state.steps = None
        elif program == "set":
            _set(arguments, state)
        elif program == "shift":
            _shift("".join(arguments) or "1", state)
        elif program in ("cd", "pushd", "popd"):
            folder = self.site.entered(arguments, state.text(FOLDER))
            state.variables[FOLDER] = state.variables["PWD"] = Variable(folder or unknown("PWD"))
            return bool(folder) or None
        elif program == "shopt" and {"expand_aliases", "lastpipe", "nocasematch"} & set(arguments):
            raise InputError(f"at line {self.line}, shopt changes how bash reads it, so {ASK_LOG}")
        return {"true": True, ":": True, "echo": True, WRITES: True, "false": False}.get(program)

    def _call(self, body: Node, arguments: list[str], state: State) -> Ends:
        if body is None:  # it has one definition or another
            self._lose_track(state, f"the function at line {self.line}")
        inner = replace(self, depth=self.depth + 1)
        state.hide(ARGUMENTS, inner.depth)
        state.variables[ARGUMENTS] = Variable(arguments)
        return _restored(inner._returned(body, state), inner.depth)

    def _returned(self, body: Node, state: State) -> Ends:
        inner = replace(self, jumps={})
        succeeded, failed = inner.follow(body, state)
        returned = inner.jumps.pop("return", None)  # with a status that we do not follow
        for jump in inner.jumps:
            raise InputError(f"a `{jump}` does not leave just its own loop, so {ASK_LOG}")
        return merged(succeeded, returned), merged(failed, returned)

    def _eval(self, text: str, raw: list[str], state: State) -> Ends:
        if _ENVIRONMENT_HOOK.search(" ".join(raw)):
            return state, state
        if "$(...)" in plain(text) or not is_known("".join(text.split("=")[0].split()[:1])):
            self._lose_track(state, f"eval at line {self.line}")
        return replace(self, is_inner=True).follow(parse_script(text, self.usage), state)

    def _source(self, arguments: list[str], state: State) -> Ends:
        name, folder, outer = "".join(arguments[:1]), state.text(FOLDER), state.variables["BASH_SOURCE"]
        if (text := self.site.script(name, folder)) is None or (text and arguments[1:]):
            self._lose_track(state, f"source {plain(name)}")
            return state, state
        state.variables["BASH_SOURCE"] = Variable(posixpath.join(folder, name))
        ends = replace(self, is_inner=True)._returned(parse_script(text, self.usage), state)
        for end in filter(None, ends):
            end.variables["BASH_SOURCE"] = outer
        return ends

    def _lose_track(self, state: State, cause: str) -> None:
        self.findings.unread.append(cause)
        state.forget(*(name for name in state.variables if name.isidentifier() and name not in ("HOME", "IFS")))
        state.is_open = True


def _restored(ends: Ends, depth: int) -> Ends:
    for state in filter(None, ends):
        state.restore(depth)
    return ends


def _set(words: list[str], state: State) -> None:
    while words and words[0][:1] in ("-", "+") and words[0] != "--":
        word, *words = words
        names = [*word[1:], *(words.pop(0) for _ in range(min(word.count("o"), len(words))))]
        for option in {OPTIONS[name] for name in names if name in OPTIONS}:
            state.variables[option] = Variable("on" if word[0] == "-" else None)
            if option == OPTIONS["a"]:
                state.add_step(["set", f"{word[0]}a"])
    if words:
        state.variables[ARGUMENTS] = Variable(words[words[0] == "--" :])


def _shift(count: str, state: State) -> None:
    if not re.fullmatch("[0-9]{1,3}", count) or uncounted(state.arguments[: int(count)]):
        if state.arguments:
            state.forget(ARGUMENTS)
    elif int(count) <= len(state.arguments):
        state.variables[ARGUMENTS] = Variable(state.arguments[int(count) :])
