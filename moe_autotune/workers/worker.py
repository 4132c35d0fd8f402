"""A worker: an object that lives in a disposable process, which is replaced after any fault."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import IO, Any, Protocol

from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.workers.outside_signals import ending_signal, tells_of_outside_signal

# Compiled kernels are never unloaded, so a long search would otherwise fill the device.
_CALLS_PER_PROCESS = 10_000
_MOST_INTERRUPTIONS = 4  # of one call
_WAIT_STEP_S = 1.0


class Worker(Protocol):
    def call(self, method: str, *args: Any, limit_s: float | None = None) -> Any:
        """The result of the object's method, or a `WorkerError`. Building the object is outside the limit.

        A call that a signal from outside ends or pauses is made again.
        """

    def start(self) -> None:
        """Build the object, unless it is already there. Raises `WorkerError`."""

    def close(self) -> None:
        """End the process for good. Another thread may call this, to interrupt a call."""


class WorkerClosedError(BaseException):
    """The run is being stopped. Not an `Exception`, so that it is never taken for a tactic's fault."""


class _InterruptedError(Exception):
    """A signal from outside ended the process, or holds it paused."""


def worker_environment(parent: Mapping[str, str]) -> dict[str, str]:
    environment = {**parent, "PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
    if not any(name in parent for name in ALLOCATOR_VARIABLES):
        environment[ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    return environment


class ProcessWorker:
    """Holds `build()` in a child process on this machine. `build`, arguments and results are pickled."""

    def __init__(self, build: Callable[[], object], *, unset: tuple[str, ...] = ()) -> None:
        self._build, self._unset = build, unset
        self._child: _Child | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        _despite_signals(self._start)

    def call(self, method: str, *args: Any, limit_s: float | None = None) -> Any:
        def attempt() -> Any:
            self._start()
            answer = self._exchange((method, args), limit_s)
            if self._child and self._child.was_paused:  # the pause may be in what it timed
                answer = self._exchange((method, args), limit_s)
            return answer

        return _despite_signals(attempt)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()
        if self._child and not self._child.busy:
            self._discard()

    def _start(self) -> None:
        if self._child and self._child.calls >= _CALLS_PER_PROCESS:
            self._discard()
        with self._lock:
            if self._closed:
                raise WorkerClosedError
            if self._child:
                return
            environment = worker_environment(os.environ)
            for name in self._unset:
                environment.pop(name, None)
            self._child = _Child(environment)
        self._exchange(self._build, None)

    def _exchange(self, message: object, limit_s: float | None) -> Any:
        if (child := self._child) is None:
            raise WorkerClosedError
        try:
            return child.exchange(message, limit_s)
        except BaseException:
            # Even after a plain exception or a wrong result: a CUDA error sticks, and a stray write spoils weights.
            self._discard()
            if self._closed:
                raise WorkerClosedError from None
            raise

    def _discard(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.release()


def _despite_signals(attempt: Callable[[], Any]) -> Any:
    for _ in range(_MOST_INTERRUPTIONS):
        try:
            return attempt()
        except _InterruptedError as error:
            cause = str(error)
    reason = f"something outside stopped {_MOST_INTERRUPTIONS} workers in a row ({cause}). The same command resumes."
    raise WorkerError(Failure.UNAVAILABLE, reason)


class _Child:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - libraries must not print into our --json
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moe_autotune.workers.worker_main", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # never written: the child dies when it closes
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C reaches only us, and a kill reaches the child's compilers too
            )
        self._connection = Connection(ours.detach())
        self.calls, self.busy = 0, False
        self.was_paused = False  # during the last exchange

    def exchange(self, message: object, limit_s: float | None) -> Any:
        self.calls += 1
        self.busy, self.was_paused = True, False
        log_start = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send(message)
            self._wait(limit_s)
            failure, answer, was_resumed = self._connection.recv()
        except (EOFError, OSError):
            raise self._death(log_start) from None
        finally:
            self.busy = False
        self.was_paused |= was_resumed
        if failure is Failure.ERROR:
            # A compiler prints its complaint, and the exception holds only its exit status.
            answer += self._last_output(log_start)
        if failure:
            raise _fault(failure, answer)
        return answer

    def _wait(self, limit_s: float | None) -> None:
        """In steps, so that a time in which the whole job stood still counts as one step."""
        left_s = math.inf if limit_s is None else limit_s
        while left_s > 0:
            step_s = min(left_s, _WAIT_STEP_S)
            start_s = time.monotonic()
            has_answer = self._connection.poll(step_s)
            # A frozen container gets no signal, so only the clock tells.
            self.was_paused |= time.monotonic() - start_s > step_s + _WAIT_STEP_S
            if has_answer:
                return
            left_s -= step_s
        changed_pid, status = os.waitpid(self._process.pid, os.WUNTRACED | os.WNOHANG)
        if changed_pid and os.WIFSTOPPED(status):
            raise _InterruptedError("paused for longer than the time limit")
        raise WorkerError(Failure.HANG, f"no answer in {limit_s:g} s")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def release(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver, it cannot be reaped
            self._process.communicate(timeout=60)
        self._connection.close()
        self._log.close()

    def _death(self, log_start: int) -> Exception:
        try:
            status = self._process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            return WorkerError(Failure.HANG, "the worker stopped answering")
        if status == -signal.SIGKILL:
            return WorkerError(
                Failure.OUT_OF_MEMORY, "the worker was killed, which the system does when memory is short"
            )
        number = ending_signal(status)
        cause = signal.strsignal(number) if number else f"exit status {status}"
        return _fault(Failure.CRASH, f"{cause}{self._last_output(log_start)}")

    def _last_output(self, log_start: int) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 300, log_start))
        text = " ".join(self._log.read().decode(errors="replace").split())
        return f" (last output: {text})" if text else ""


def _fault(failure: Failure, reason: str) -> Exception:
    return _InterruptedError(reason) if tells_of_outside_signal(reason) else WorkerError(failure, reason)
