"""Marks that stand in a text for what a file does not settle. They are noncharacters, which no real text holds."""

import re
from collections.abc import Sequence

_OPEN, _UNSET, _END = "\ufdd0", "\ufdd1", "\ufdd2"
UNCOUNTED = "\ufdd3"  # follows a mark that may become no word, or several

MARK = re.compile(f"([{_OPEN}{_UNSET}])(\\w*)(@?){_END}{UNCOUNTED}*")
PLAIN_MARK = re.compile(r"\$\{(\w+)(\[@\])?\}|\$\(\.\.\.\)")  # as `plain` writes one


def unknown(name: str = "", *, holds_flags: bool = False) -> str:
    """What only running the file would tell. With a name, the user can give it."""
    return f"{_OPEN}{name if name.isidentifier() else ''}{'@' * holds_flags}{_END}"


def unset(name: str, *, holds_flags: bool = False) -> str:
    """A variable that nothing sets. It is empty for defaults and conditions, and asked for in a serve command."""
    return f"{_UNSET}{name}{'@' * holds_flags}{_END}"


def is_known(text: str) -> bool:
    return _END not in text


def emptied(text: str) -> str:
    """As it is in an empty environment."""
    return MARK.sub(lambda mark: "" if mark[1] == _UNSET else mark[0], text)


def is_filled(text: str) -> bool | None:
    """None if only running the file would tell."""
    if MARK.sub("", text):
        return True
    return None if emptied(text) else False


def may_hold_flags(value: object) -> bool:
    return isinstance(value, list) or bool(re.search(rf"^-|\s-|@{_END}", str(value)))


def plain(text: str) -> str:
    """With `${NAME}`, `${NAME[@]}` or `$(...)` for each mark, which is how the rest of the program sees them."""
    return MARK.sub(_plain_mark, text)


def _plain_mark(mark: re.Match[str]) -> str:
    _, name, holds_flags = mark.groups()
    if holds_flags:
        return f"${{{name or 0}[@]}}"
    return f"${{{name}}}" if name else "$(...)"


def uncounted(words: Sequence[str]) -> str | None:
    """A mark for the first of the words that may be none or several, and so leaves the later ones' places in doubt."""
    for mark in MARK.finditer(" ".join(words)):
        if mark[3] or mark[0].endswith(UNCOUNTED):
            return unknown(mark[2], holds_flags=bool(mark[3]))
    return None


def askable(name: str, value: str) -> str:
    """A variable's value. Where no other name says what is missing in it, the user is asked for this one."""
    if re.search(r"\s", value) or all(mark[2].isidentifier() for mark in MARK.finditer(value)):
        return value
    return (unknown if emptied(value) else unset)(name, holds_flags=may_hold_flags(value))
