"""The time and the host memory that a process and its descendants take."""

import contextlib
import time

import psutil

from moe_autotune.core.units import format_bytes


class Usage:
    """It knows only what `sample` has seen."""

    def __init__(self, pid):
        self._root = psutil.Process(pid)
        self._started = time.monotonic()
        self._cpu_s = {}
        self.peak_bytes = 0

    @property
    def wall_s(self):
        return time.monotonic() - self._started

    @property
    def processes(self):
        """All that were seen, since one whose parent has ended can no longer be found."""
        return list(self._cpu_s)

    def sample(self):
        held_bytes = 0
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                held_bytes += memory.rss - memory.shared  # the system can drop the pages that come from files
                self._cpu_s[process] = sum(process.cpu_times()[:2])
        self.peak_bytes = max(self.peak_bytes, held_bytes)

    def _family(self):
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def __str__(self):
        cpu_s = sum(self._cpu_s.values())
        return f"{self.wall_s:.0f} s, {cpu_s:.0f} CPU seconds and {format_bytes(self.peak_bytes)} of host memory"
