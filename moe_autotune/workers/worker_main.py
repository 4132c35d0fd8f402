"""The child's side of a worker: build the object, then answer calls on it."""

import fcntl
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

from moe_autotune.core.errors import MoeAutotuneError, UnavailableError
from moe_autotune.measure.trial import Failure, WrongResultError

_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "bad_alloc", "status_alloc_failed")


def classify(error: BaseException) -> tuple[Failure, str]:
    text = " ".join(str(error).split())[:400]
    if isinstance(error, WrongResultError):
        return Failure.WRONG_RESULT, text
    if isinstance(error, UnavailableError):
        return Failure.UNAVAILABLE, text
    if isinstance(error, MemoryError) or any(phrase in text.lower() for phrase in _OUT_OF_MEMORY_PHRASES):
        return Failure.OUT_OF_MEMORY, text or type(error).__name__
    if isinstance(error, OSError | ImportError):  # a full disk or a missing library is no tactic's fault
        return Failure.UNAVAILABLE, f"{type(error).__name__}: {text}"
    return Failure.ERROR, text if isinstance(error, MoeAutotuneError) else f"{type(error).__name__}: {text}"


def _die_with_parent() -> None:
    """Have the kernel signal our process group when the parent's end of standard input closes.

    A watching thread could be starved by a call that hangs holding the GIL, and Linux's parent-death signal
    fires when the spawning thread ends.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(0, 1)
    except BlockingIOError:
        return
    sys.exit("the parent is already gone")


def _was_resumed() -> bool:
    """Whether the process was paused and let go on since the last time of asking."""
    if signal.SIGCONT not in signal.sigpending():
        return False
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCONT])  # which discards it
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
    return True


def main() -> None:
    _die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a library could turn a KeyboardInterrupt into an error of its own
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])  # it still resumes us, and stays there to be seen
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an expected outcome, and its core would be huge
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    try:
        target = connection.recv()()
        connection.send((None, None, False))
        while True:
            method, args = connection.recv()
            _was_resumed()  # a pause between calls spoils nothing
            answer = getattr(target, method)(*args)
            connection.send((None, answer, _was_resumed()))
    except Exception as error:  # the worker boundary: whatever went wrong is the parent's to record
        connection.send((*classify(error), False))


if __name__ == "__main__":
    main()
