"""The outcome of a script's conditions: True, False, or None where only running it would tell."""

import fnmatch
import operator
from collections.abc import Container

from moe_autotune.readers.launch.script.syntax import Chain, Command, Group, Node
from moe_autotune.readers.launch.script.words import UNKNOWN

TEST_PROGRAMS = ("[", "[[", "test")

_QUESTIONS = (*TEST_PROGRAMS, "!", "grep", "pgrep", "command", "which", "type", "ls", "nvidia-smi")
_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def outcome(words: list[str], set_names: Container[str]) -> bool | None:
    """Of a `test` command, given the words after its first."""
    operands = words[:-1] if words[-1:] in (["]"], ["]]"]) else words
    if operands[:1] == ["!"]:
        return negated(outcome(operands[1:], set_names))
    if len(operands) == 2 and operands[0] in ("-n", "-z"):
        is_filled = _is_filled(operands[1], set_names)
        return is_filled if operands[0] == "-n" else negated(is_filled)
    if len(operands) != 3 or any(map(UNKNOWN.search, operands)):
        return None
    left, relation, right = operands
    if relation in ("=", "==", "!="):
        is_equal = fnmatch.fnmatchcase(left, right) if words[-1] == "]]" else left == right
        return is_equal == (relation != "!=")
    if relation in _ORDERS and all(side.isdecimal() and len(side) < 20 for side in (left, right)):
        return _ORDERS[relation](int(left), int(right))
    return None


def negated(result: bool | None) -> bool | None:
    return None if result is None else not result


def is_question(node: Node, functions: Container[str]) -> bool:
    """Whether it is there to fail at times. Any other command is taken to succeed."""
    if isinstance(node, Chain):
        return is_question(node.left, functions) or is_question(node.right, functions)
    if isinstance(node, Group):
        return any(is_question(each, functions) for each in node.body)
    program = str(node.words[0]) if isinstance(node, Command) else ""
    return program in _QUESTIONS or program in functions or program.startswith("((")


def _is_filled(word: str, set_names: Container[str]) -> bool | None:
    """A variable that nothing sets counts as empty, as it does in ${NAME:-default}."""
    if not (missing := UNKNOWN.fullmatch(word)):
        return bool(word)
    return False if missing[1] and missing[1] not in set_names else None
