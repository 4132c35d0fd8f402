"""The commands that set variables. One that we do not follow makes unknown the variables that it names."""

import re
from collections.abc import Sequence

from moe_autotune.core.errors import InputError
from moe_autotune.readers.launch import marks
from moe_autotune.readers.launch.quoting import assignment_step, spelled
from moe_autotune.readers.launch.script.state import SEPARATORS, State, Value, Variable
from moe_autotune.readers.launch.script.syntax import ASK_LOG, Assignment
from moe_autotune.readers.launch.script.words import Expander

_READERS = ("read", "mapfile", "readarray", "getopts", "coproc")


def evaluated(assignment: Assignment, expander: Expander) -> tuple[str, Value, list[str]]:
    """The variable's name, its new value, and the step that gives it."""
    name, raw = assignment.name.partition("[")[0], assignment.value
    earlier = expander.state.value(name)
    if isinstance(raw, list):
        value: Value = expander.words(raw)
        if assignment.appends and earlier is not None:
            value = [*([earlier] if isinstance(earlier, str) else earlier), *value]
        is_followed = not any(item.startswith("[") for item in raw)
        step = assignment_step(name, value)
    else:
        value = (str(earlier or "") if assignment.appends else "") + expander.text(raw)
        step = spelled(f"{assignment.name}{'+' * assignment.appends}={raw}", [f"{name}={value}"])
        value = marks.askable(name, value)
        is_followed = name == assignment.name and not isinstance(earlier, list)
    if name in expander.state.pinned:
        step = assignment_step(name, expander.state.pinned[name])
    return name, value if is_followed else [marks.unknown(name, holds_flags=True)], [*step]


def declare(words: Sequence[str | Assignment], expander: Expander, depth: int) -> bool:
    """`export`, `local` and their like, `depth` functions deep. False if it may have set any variable."""
    state, program = expander.state, words[0]
    options = {letter for word in words if isinstance(word, str) and word[:1] in "-+" for letter in word} - {"-"}
    if options & set("fFp") or (program == "local" and not depth):
        return True
    given = [each for word in words[1:] for each in _declared(word, expander)]  # all before any is assigned
    exports = program == "export" or "x" in options
    is_local = depth and program not in ("export", "readonly") and "g" not in options
    for name, value, step in (each for each in given if each[0].isidentifier()):
        if ("n" in options and program != "export") or ("g" in options and _is_local(name, state)):
            raise InputError(f"{name} is declared to stand for another variable, so {ASK_LOG}")
        earlier = state.variables.get(name, Variable())
        is_new = is_local and f"{depth}:{name}" not in state.variables
        if is_new:
            state.hide(name, depth)
            state.variables[name] = earlier._replace(value=None)
        if value is not None or exports:
            state.assign(name, state.value(name) if value is None else value, exports=exports)
            state.add_step(["export", *step] if exports else step)
        for key in [key for key in state.variables if key.startswith("-") and key.endswith(f":{name}")]:
            state.variables[key] = Variable(marks.unknown(name), is_exported=None)  # bash may let it outlive `A=1 f`
        if options - set("xagr") or (value is None and (options - {"x"} or (is_new and earlier.is_exported))):
            state.forget(name, is_opaque=bool(options - set("xag")))
            state.steps = None
        if program == "readonly" or "r" in options:
            state.variables[name] = state.variables.get(name, Variable())._replace(is_opaque=True)
    return all(marks.is_known(name) for name, _, _ in given)


def _declared(word: str | Assignment, expander: Expander) -> list[tuple[str, Value | None, list[str]]]:
    if isinstance(word, Assignment):
        has_braces = re.search(r"(?<!\$)\{.*(,|\.\.)", re.sub(r"'[^']*'|\"[^\"]*\"", "", str(word.value)))
        return [evaluated(word._replace(value=marks.unknown()) if has_braces else word, expander)]
    found: list[tuple[str, Value | None, list[str]]] = []
    for text in expander.words([word], decides=True):  # as in `export "$NAME=VALUE"`
        name, equals, value = text.partition("=")
        is_plain = not (marks.uncounted([value]) or name.endswith(("+", "]")) or value.startswith("("))
        found.append((name if is_plain else marks.unknown(), value if equals else None, [text]))
    return found


def unset(words: Sequence[str], state: State) -> None:
    for name in (word.partition("[")[0] for word in words):
        if "-f" in words:
            state.functions.pop(name, None)
        elif name not in words or _is_local(name, state) or state.variables.get(name, Variable()).is_opaque:
            state.forget(name)  # an item of an array, or a variable that may hide another
        elif name.isidentifier():
            state.variables[name] = Variable(SEPARATORS if name == "IFS" else None)


def assigned_unseen(words: Sequence[str]) -> list[str]:
    """The variables that the command may set in a way that we do not follow. A name may itself be unknown."""
    program, *arguments = words
    if program not in _READERS and not (program in ("printf", "wait") and "".join(arguments).startswith(("-v", "-p"))):
        return []
    named = [word.removeprefix("-v").partition("[")[0] for word in arguments[: 2 if program == "printf" else None]]
    return [*(word for word in named if word.isidentifier() or word == named[-1]), "OPTIND", "OPTARG", "REPLY"]


def _is_local(name: str, state: State) -> bool:
    return any(key.endswith(f":{name}") for key in state.variables)
