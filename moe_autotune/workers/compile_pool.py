"""Compiles tactics in parallel, ahead of the worker that times them. They meet in the compiler's cache on disk."""

import functools
import itertools
import queue
import threading
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch

from moe_autotune.backends import make_runner
from moe_autotune.backends.space import Compiled, Space
from moe_autotune.core.tactic import Tactic
from moe_autotune.workers.cluster import Slot
from moe_autotune.workers.worker import Worker, WorkerClosedError

_STOP, _NOW, _LATER = range(3)


@dataclass
class _Build:
    """One kernel, named by the first tactic that needed it."""

    tactic: Tactic
    tokens: int
    index: int
    result: Future[Compiled] = field(default_factory=Future)

    @property
    def is_taken(self) -> bool:
        return self.result.running() or self.result.done()


class CompilePool:
    """`slot.compile_workers` processes, each started when it is first needed. No GPU is touched.

    Work is dealt out by build and not by tactic, so two tactics that share a kernel never compile it side by side.
    """

    def __init__(self, space: Space, slot: Slot, limit_s: float) -> None:
        self._space = space
        self._limit_s = limit_s
        self._builds: dict[Hashable, _Build] = {}
        self._queue: queue.PriorityQueue[tuple[int, int, _Build | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        make = functools.partial(make_runner, space, torch.device("meta"))
        self._workers = [slot.make_worker(make, unset=("TRITON_INTERPRET",)) for _ in range(slot.compile_workers)]
        for worker in self._workers:
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def request(self, tactics: Iterable[Tactic], tokens: int, *, later: bool = False) -> None:
        """Queue these tactics: with `later`, for whenever nothing else is waiting."""
        for tactic in tactics:
            self._queue_builds(tactic, tokens, _LATER if later else _NOW)

    def result(self, tactic: Tactic, tokens: int) -> Compiled:
        """Wait for a tactic. Raises `WorkerError` if it does not compile."""
        builds = self._queue_builds(tactic, tokens, _NOW)
        return Compiled.worst(build.result.result() for build in builds)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for build in self._builds.values():
                if not build.is_taken:
                    build.result.set_exception(WorkerClosedError())
        for worker in self._workers:
            self._queue.put((_STOP, next(self._arrivals), None))
            worker.close()

    def _queue_builds(self, tactic: Tactic, tokens: int, priority: int) -> list[_Build]:
        builds = []
        with self._lock:
            if self._closed:
                raise WorkerClosedError
            for index, key in enumerate(self._space.builds(tactic, tokens)):
                build = self._builds.setdefault(key, _Build(tactic, tokens, index))
                builds.append(build)
                if not build.is_taken:
                    self._queue.put((priority, next(self._arrivals), build))
        return builds

    def _serve(self, worker: Worker) -> None:
        while build := self._queue.get()[2]:
            with self._lock:
                if build.is_taken:  # it was asked for twice
                    continue
                build.result.set_running_or_notify_cancel()
            try:
                compiled = worker.call("build", build.tactic, build.tokens, build.index, limit_s=self._limit_s)
                build.result.set_result(compiled)
            except BaseException as error:  # raised again in the thread that waits for it
                build.result.set_exception(error)
