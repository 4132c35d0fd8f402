"""Follows a script's branches and loops. Where a condition is unknown, both ways are followed."""

import itertools
from dataclasses import dataclass, field, replace

from moe_autotune.readers.launch.marks import uncounted, unknown
from moe_autotune.readers.launch.quoting import assignment_step
from moe_autotune.readers.launch.script.state import STOPS_ON_ERROR, State, merged
from moe_autotune.readers.launch.script.syntax import Command, Function, Group, If, Loop, Node
from moe_autotune.readers.launch.script.words import Expander
from moe_autotune.readers.launch.serve_command import Usage

_EXACT_TURNS = 32  # after which a loop is followed only until it tells nothing new

Ends = tuple[State | None, State | None]  # after success and after failure; None for one that cannot happen


def ending(state: State | None, succeeds: bool | None) -> Ends:
    return None if succeeds is False else state, None if succeeds else state


@dataclass(kw_only=True)
class Flow:
    usage: Usage
    passes_exits: bool = False  # as if each certain `exit` were for want of something that the user gives
    jumps: dict[str, State | None] = field(default_factory=dict)  # by `break` and its like, on their way
    is_tested: bool = False  # where `set -e` does nothing

    def command(self, command: Command, state: State) -> Ends:
        raise NotImplementedError

    def follow(self, node: Node, state: State | None) -> Ends:
        """It may change `state`."""
        if state is None or node is None or isinstance(node, bool):
            return ending(state, node if isinstance(node, bool) else None)
        self.usage.spend(len(state.variables) // 10)
        match node:
            case Command():
                succeeded, failed = self.command(node, state)
                stops = failed and failed.text(STOPS_ON_ERROR) == "on" and not (self.is_tested or self.passes_exits)
                return succeeded, None if stops else failed
            case Group(body, is_subshell=True):
                replace(self, jumps={}).follow(Group(body), state.copy())
                return state, state
            case Group(body):
                ends: Ends = state, None
                for each in body:
                    ends = self.follow(each, merged(*ends))
                return ends
            case If(condition, then, otherwise):
                succeeded, failed = self._tested(condition, state)
                follow = (replace(self, passes_exits=False) if succeeded and failed else self).follow
                first, second = follow(then, succeeded), follow(otherwise, failed)
                return merged(first[0], second[0]), merged(first[1], second[1])
            case Loop():
                return ending(self._loop(node, state), None)
            case Function(name, body):
                state.functions[name] = body
        return state, None

    def _tested(self, condition: Node, state: State | None) -> Ends:
        succeeded, failed = replace(self, is_tested=True).follow(condition, state)
        return succeeded, failed.copy() if failed and failed is succeeded else failed

    def _loop(self, loop: Loop, entry: State) -> State | None:
        items = Expander(entry, self.usage).words(loop.items or (), decides=True)
        is_counted = loop.items is not None and not uncounted(items)
        state: State | None = entry
        left: list[State] = []
        for turn in range(len(items)) if is_counted else itertools.count():
            if state is None:
                break
            before, inner = state.copy(), replace(self, jumps={})
            state, done = (state, None) if is_counted else inner._tested(loop.condition, state)
            if state and loop.name:
                state.assign(loop.name, items[turn] if is_counted else unknown(loop.name))
                state.add_step(assignment_step(loop.name, state.value(loop.name) if is_counted else unknown()))
            ends = inner.follow(loop.body, state)
            left += filter(None, [done, inner.jumps.pop("break", None)])
            state = merged(*ends, inner.jumps.pop("continue", None))
            self.jumps |= {kind: merged(each, self.jumps.get(kind)) for kind, each in inner.jumps.items()}
            if state and not is_counted and (left or turn >= _EXACT_TURNS):
                state = merged(before, state)
                state = None if state == before else state
        return merged(state, *left)
