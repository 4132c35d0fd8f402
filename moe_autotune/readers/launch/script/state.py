"""What a shell holds at one point of a script. Where paths meet, whatever they disagree on becomes unknown."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from moe_autotune.readers.launch.marks import is_known, may_hold_flags, unknown
from moe_autotune.readers.launch.quoting import assignment_step, have_spellings
from moe_autotune.readers.launch.script.syntax import Node

# Kept among the variables, under names that no script can assign.
ARGUMENTS, FOLDER, EXPORTS_ALL, STOPS_ON_ERROR = "@", ".", "-a", "-e"
SEPARATORS = " \t\n"  # what IFS starts as
OPTIONS = {"a": EXPORTS_ALL, "allexport": EXPORTS_ALL, "e": STOPS_ON_ERROR, "errexit": STOPS_ON_ERROR}
_TARGET = re.compile(r"(\w+)(?:\[[^]]*\])? *(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--) *(\w+)")
_BASHS_OWN = re.compile(
    r"\W|_|BASH\w*|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|REPLY|MAPFILE|OPT(ARG|IND|ERR)|(E?U|PP)ID|HOSTNAME"
    r"|(OS|HOST|MACH)TYPE|EPOCH\w+|SHELL(OPTS)?|SHLVL|PATH|TERM|(OLD)?PWD"
)

Value = str | list[str]


class Variable(NamedTuple):
    value: Value | None = None
    is_exported: bool | None = False  # None if it may be
    is_opaque: bool = False  # as after `declare -i`: we cannot tell what an assignment does to it


@dataclass
class State:
    pinned: Mapping[str, str]  # the user's values, which no assignment changes
    variables: dict[str, Variable]
    functions: dict[str, Node] = field(default_factory=dict)
    steps: tuple[tuple[str, ...], ...] | None = ()  # that have prepared the shell; None if they cannot be repeated
    is_open: bool = False  # whether something that we did not follow may have set any variable

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), functions=dict(self.functions))

    def value(self, name: str) -> Value | None:
        if name in self.pinned:
            return self.pinned[name]
        if name in self.variables:
            return self.variables[name].value
        return unknown(name) if _BASHS_OWN.fullmatch(name) or (self.is_open and name.isidentifier()) else None

    def text(self, name: str) -> str:
        return str(self.value(name) or "")

    @property
    def arguments(self) -> list[str]:
        return list(self.variables[ARGUMENTS].value or ())

    @property
    def environment(self) -> dict[str, str]:
        exports = {name: each.is_exported for name, each in self.variables.items() if each.is_exported is not False}
        values = {name: self.value(name) if exports[name] else unknown(name) for name in exports if name.isidentifier()}
        return {name: value for name, value in values.items() if isinstance(value, str)}

    def assign(self, name: str, value: Value | None, *, exports: bool = False) -> None:
        earlier, exports_all = self.variables.get(name, Variable()), self.text(EXPORTS_ALL)
        self.variables[name] = Variable(value, exports or bool(exports_all) or earlier.is_exported, earlier.is_opaque)
        if name.isidentifier() and (earlier.is_opaque or not is_known(exports_all)):
            self.forget(name)

    def forget(self, *names: str, is_opaque: bool = False) -> None:
        for name in names:
            earlier = self.variables.get(name, Variable())
            changed = Variable(None, bool(self.text(EXPORTS_ALL)) or earlier.is_exported, is_opaque)
            self.variables[name] = _unknown(name, [changed, earlier])

    def forget_targets(self, arithmetic: str) -> None:
        self.forget(*filter(str.isidentifier, map("".join, _TARGET.findall(arithmetic))))

    def hide(self, name: str, depth: int) -> None:
        """Keep the variable until `restore`. The depth is negative where a command has its own, as in `A=1 f`."""
        self.variables.setdefault(f"{depth}:{name}", self.variables.get(name, Variable()))

    def restore(self, depth: int) -> None:
        for key in [key for key in self.variables if key.startswith(f"{depth}:")]:
            name = key.partition(":")[2]
            self.variables[name] = self.variables.pop(key)
            if name.isidentifier():
                self.add_step(assignment_step(name, self.value(name)))

    def add_step(self, words: Sequence[str]) -> None:
        has_room = self.steps is not None and len(self.steps) < 1000 and have_spellings(words)
        self.steps = (*(self.steps or ()), tuple(words)) if has_room else None


def merged(*states: State | None) -> State | None:
    """What holds after any one of them. None stands for a path that nothing takes."""
    return reduce(_joined, filter(None, states), None)


def _joined(one: State | None, other: State) -> State:
    if one is None or one is other:
        return other
    variables = {**one.variables, **other.variables}
    for name in (name for name in variables if one.variables.get(name) != other.variables.get(name)):
        variables[name] = _unknown(name, [each.variables.get(name, Variable()) for each in (one, other)])
    functions = dict.fromkeys([*one.functions, *other.functions])
    functions |= {name: body for name, body in one.functions.items() if other.functions.get(name) is body}
    steps = one.steps if one.steps == other.steps else None
    return State(one.pinned, variables, functions, steps, one.is_open or other.is_open)


def _unknown(name: str, possible: list[Variable]) -> Variable:
    values, (is_exported, other), opacities = zip(*possible, strict=True)
    mark = unknown(name.rpartition(":")[2], holds_flags=any(map(may_hold_flags, values)))
    value = [mark] if any(isinstance(each, list) for each in values) else mark
    return Variable(value, is_exported if is_exported == other else None, any(opacities))
