"""The time budget: when a run's searches must end, and when everything must."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class TimeBudget:
    """Both times are on the monotonic clock."""

    search_end_s: float
    end_s: float

    @classmethod
    def starting_now(cls, budget_s: float | None, reserved_s: float = 0.0) -> "TimeBudget":
        """`reserved_s` is kept from the searches, for what follows them."""
        end_s = time.monotonic() + (budget_s or math.inf)
        return cls(end_s - reserved_s, end_s)

    @property
    def is_spent(self) -> bool:
        return time.monotonic() >= self.end_s

    def search_deadline_s(self, tasks_left: int) -> float:
        """For the first of the tasks that are left, which share the time evenly."""
        now_s = time.monotonic()
        return now_s + (self.search_end_s - now_s) / tasks_left
