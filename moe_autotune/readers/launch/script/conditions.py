"""The outcome of `test`, `[` and `[[`: True, False, or None where we do not follow it."""

import fnmatch
import glob
import operator
import re
from collections.abc import Callable

from moe_autotune.readers.launch.marks import emptied, is_filled, is_known, uncounted
from moe_autotune.readers.launch.script.words import Expander

TEST_PROGRAMS = ("[", "[[", "test")

_NEGATED = {True: False, False: True, None: None}
_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def outcome(raw: list[str], expander: Expander, has_file: Callable[[str], bool]) -> bool | None:
    operands = raw[1:] if raw[0] == "test" else raw[1:-1]
    if raw[0] != "[[":
        words = expander.words(operands, decides=True)
        return None if uncounted(words) or (raw[0], raw[-1] == "]") == ("[", False) else _test(words, has_file)
    words = [emptied(expander.text(each)) for each in operands]
    if _ORDERS.keys() & operands:  # its operands are arithmetic
        expander.state.forget_targets(" ".join(operands))
    if len(words) < 3 or operands[-2] not in ("=", "==", "!=") or operands[:-3] not in ([], ["!"]):
        return None if {"&&", "||"} & set(operands) else _test(words, has_file)
    pattern = emptied(expander.text(operands[-1], escape=glob.escape))
    if pattern != "*" and (not is_known(words[-3] + pattern) or re.search(r"\[[\^:]|[\\(]", pattern)):
        return None
    return fnmatch.fnmatchcase(words[-3], pattern) ^ (operands[-2] == "!=") ^ (len(words) == 4)


def _test(words: list[str], has_file: Callable[[str], bool]) -> bool | None:
    match words:
        case [word] | ["-n", word]:
            return is_filled(word)
        case ["-z", word]:
            return _NEGATED[is_filled(word)]
        case ["-f" | "-e" | "-r", name]:
            return has_file(name) or None  # the server's machine may have one that we lack
        case [left, "=" | "==" | "!=" as relation, right]:
            return (left == right) ^ (relation == "!=") if is_known(left + right) else None
        case [left, relation, right] if relation in _ORDERS:
            are_numbers = all(re.fullmatch("0|[1-9][0-9]{0,17}", side) for side in (left, right))
            return _ORDERS[relation](int(left), int(right)) if are_numbers else None
        case ["!", *rest] if not {"-a", "-o"} & set(rest):
            return _NEGATED[_test(rest, has_file)]
    return None
