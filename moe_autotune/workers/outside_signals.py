"""Signals that come from a person or a batch scheduler, and so say nothing of the tactic that was running."""

import re
import signal

_OUTSIDE = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM),
)
_NAMES = "|".join(each.name for each in _OUTSIDE)
_STATUSES = "|".join(str(-each) for each in _OUTSIDE)
_DESCRIPTIONS = "|".join(re.escape(signal.strsignal(each) or each.name) for each in _OUTSIDE)
# How we, Python's subprocess, Triton and GCC each say that one of them ended a process.
_TRACE = re.compile(
    rf"^({_DESCRIPTIONS})( \(last output|$)"
    rf"|died with <Signals\.({_NAMES})"
    rf"|with error code ({_STATUSES})\b"
    rf"|({_DESCRIPTIONS}) signal terminated program"
)


def ending_signal(exit_status: int) -> int | None:
    """The signal that ended a process. A library's handler may exit with 128 and its number, as shells do."""
    if exit_status < 0:
        return -exit_status
    return exit_status - 128 if exit_status - 128 in _OUTSIDE else None


def tells_of_outside_signal(reason: str) -> bool:
    """Whether the reason for a crash or an error is that such a signal ended the worker, or its compiler."""
    return bool(_TRACE.search(reason))
