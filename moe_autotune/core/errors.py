"""The errors that users see. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class MoeAutotuneError(Exception):
    """The base of every error raised on purpose. On its own, a negative answer: exit status 1."""


class InputError(MoeAutotuneError, ValueError):
    """A file, flag or argument is wrong: exit status 2."""

    def __init__(self, cause: str, fix: str = "") -> None:
        """Give the fix apart where a caller may have a better one."""
        super().__init__(f"{cause} {fix}" if fix else cause)
        self.cause = cause


class LayoutError(InputError):
    """A model cannot be divided among the ranks in that way."""


class CacheError(InputError):
    """A cache is missing, damaged or unreadable by this release."""


class StaleCacheError(CacheError):
    """A cache was tuned for another problem or environment."""


class UnavailableError(MoeAutotuneError):
    """A backend cannot run on this machine, for the one-line reason given."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or else lists them all."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word[:100].lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]}?"
    return f"Choose from: {', '.join(by_lower.values())}."
