"""How far a run has come, and how long the rest will take."""

import logging
import threading
import time

_LEAST_PACED = 0.03  # of the work, before the time left is estimated


class Progress:
    """Work is in any unit, so long as `expect` and `advance` agree. Subclasses show it; this one only logs."""

    def __init__(self) -> None:
        self._total = self._done = self._unpaced = 0.0
        self._start_s: float | None = None
        self._lock = threading.Lock()
        self.deadline_s: float | None = None  # on the monotonic clock
        self.subject = ""  # what the statuses are about, where a run has several models

    def expect(self, work: float) -> None:
        self._total += work

    def advance(self, work: float, *, measured: bool) -> None:
        """Work that was not `measured` came from the journal or was dropped, and says nothing of the pace."""
        with self._lock:
            self._done += work
            if self._start_s is None or not measured:
                self._unpaced += work
            if self._start_s is None and measured:  # the first step includes start-up, which may be a long build
                self._start_s = time.monotonic()

    @property
    def fraction(self) -> float:
        return min(self._done / self._total, 1.0) if self._total else 0.0

    @property
    def left_s(self) -> float | None:
        """None until there is a pace to go by."""
        now_s, measured = time.monotonic(), self._done - self._unpaced
        if self._start_s is None or measured <= _LEAST_PACED * self._total:
            return None
        left_s = (now_s - self._start_s) * max(self._total - self._done, 0) / measured
        return left_s if self.deadline_s is None else min(left_s, max(self.deadline_s - now_s, 0))

    def status(self, text: str) -> None:
        """What is being done now."""

    def note(self, message: str) -> None:
        """Something that the user should read. Python callers find it in the logger `moe_autotune`."""
        logging.getLogger("moe_autotune").info("%s", message)


class Share:
    """One unit of a run's work, which is never overdrawn however often its steps are repeated."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._steps: dict[object, float] = {}

    def finish_step(self, step: object, fraction: float, *, measured: bool) -> None:
        if step not in self._steps:
            self._steps[step] = fraction
            self._progress.advance(fraction, measured=measured)

    def finish(self) -> None:
        self.finish_step(self, 1 - sum(self._steps.values()), measured=False)
