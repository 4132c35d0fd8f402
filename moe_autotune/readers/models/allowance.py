"""A limit on the processor time that matching a config's patterns may take."""

import time

_TOTAL_S = 0.5  # real lists take a tenth of that
# In a process that has loaded an engine, one garbage collection can outlast the total.
_MOST_STEP_S = _TOTAL_S / 4


class Allowance:
    """Counts this thread alone, since the others' work says nothing about the patterns."""

    def __init__(self) -> None:
        self._left_s = _TOTAL_S
        self._checked_s = time.thread_time()

    def is_spent(self) -> bool:
        now_s = time.thread_time()
        self._left_s -= min(now_s - self._checked_s, _MOST_STEP_S)
        self._checked_s = now_s
        return self._left_s < 0
