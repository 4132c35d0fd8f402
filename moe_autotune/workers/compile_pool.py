"""Compiles tactics in parallel, ahead of the worker that times them. They meet in the compiler's cache on disk."""

import functools
import itertools
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch

from moe_autotune.backends import make_runner
from moe_autotune.backends.space import Compiled, Space
from moe_autotune.tactic import Tactic
from moe_autotune.workers.cluster import Slot
from moe_autotune.workers.worker import Worker, WorkerClosedError

_STOP, _NOW, _LATER = range(3)


class CompilePool:
    """`slot.compile_workers` processes, each started when it is first needed. No GPU is touched."""

    def __init__(self, space: Space, slot: Slot, limit_s: float) -> None:
        self._limit_s = limit_s
        self._results: dict[tuple[Tactic, int], Future[Compiled]] = {}
        self._queue: queue.PriorityQueue[tuple[int, int, Any]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._lock = threading.Lock()
        self._closed = False
        build = functools.partial(make_runner, space, torch.device("meta"))
        self._workers = [slot.make_worker(build, unset=("TRITON_INTERPRET",)) for _ in range(slot.compile_workers)]
        for worker in self._workers:
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def request(self, tactics: Iterable[Tactic], tokens: int, *, later: bool = False) -> None:
        """Queue these tactics: with `later`, for whenever nothing else is waiting."""
        with self._lock:
            if self._closed:
                raise WorkerClosedError
            for tactic in tactics:
                self._results.setdefault((tactic, tokens), Future())
                self._queue.put((_LATER if later else _NOW, next(self._arrivals), (tactic, tokens)))

    def result(self, tactic: Tactic, tokens: int) -> Compiled:
        """Wait for a tactic. Raises `WorkerError` if it does not compile."""
        self.request([tactic], tokens)
        return self._results[tactic, tokens].result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for result in self._results.values():
                if not (result.running() or result.done()):
                    result.set_exception(WorkerClosedError())
        for worker in self._workers:
            self._queue.put((_STOP, next(self._arrivals), None))
            worker.close()

    def _serve(self, worker: Worker) -> None:
        while key := self._queue.get()[2]:
            with self._lock:
                result = self._results[key]
                if result.running() or result.done():  # it was asked for twice
                    continue
                result.set_running_or_notify_cancel()
            try:
                result.set_result(worker.call("compile", *key, limit_s=self._limit_s))
            except BaseException as error:  # raised again in the thread that waits for it
                result.set_exception(error)
