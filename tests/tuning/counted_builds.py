"""Real compile workers that write down what each call compiled, for benchmarks/build_count.py."""

import functools
import json
import os

from moe_autotune.workers.worker import ProcessWorker


def counting_worker(log, make_runner):
    return ProcessWorker(functools.partial(_CountingRunner, log, make_runner), unset=("TRITON_INTERPRET",))


class _CountingRunner:
    def __init__(self, log, make_runner):
        from triton import knobs

        self._log, self._runner, self._builds = log, make_runner(), 0
        knobs.compilation.listener = self._hear
        if hasattr(self._runner, "launches"):  # importing an engine is no part of a build
            self._runner.launches(self._runner.space.default(1), 1)

    def _hear(self, *, cache_hit, **_):
        self._builds += not cache_hit

    def build(self, *arguments):
        self._builds, before_s = 0, _cpu_s()
        try:
            return self._runner.build(*arguments)
        finally:
            with self._log.open("a") as log:
                log.write(json.dumps({"builds": self._builds, "cpu_s": _cpu_s() - before_s}) + "\n")


def _cpu_s():
    """Of this process and of its children, such as ptxas."""
    return sum(os.times()[:4])
