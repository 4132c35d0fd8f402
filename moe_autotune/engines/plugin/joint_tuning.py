"""Living with FlashInfer's tuner, whose ranks wait for each other in every call while an engine tunes.

A rank without the plugin enters it once for each call of a layer, so every other rank must do the same.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

_PATIENCE_S = 60.0  # ranks run a layer in step, so one that has not answered by then has no plugin
_POLL_S = 0.01


def tuning_group() -> Any:
    """The ranks that are tuning together at this moment, if any are."""
    if _tuning_tuner() is None:
        return None
    return sys.modules["flashinfer.autotuner"].get_autotune_process_group()


@contextlib.contextmanager
def tuner_paused(is_paused: bool = True) -> Iterator[None]:
    """For the pieces after a call's first, whose number may differ from rank to rank."""
    tuner = _tuning_tuner() if is_paused else None
    if tuner is None:
        yield
        return
    tuner.is_tuning_mode = False  # a nested `autotune(False)` would leave it on
    try:
        yield
    finally:
        tuner.is_tuning_mode = True


class Ballots:
    """Votes among one group's ranks, who must all put the same questions in the same order.

    They go through the group's store. A collective would wait for ever for a rank that has no plugin.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._count = 0
        self._has_silent_rank = False

    def is_unanimous(self, vote: bool) -> bool:
        """Whether every rank votes yes. All that ask get the same answer, however late they are."""
        try:
            store = self._group.get_group_store()
        except (AttributeError, RuntimeError):  # then no rank has one, and "no" is the answer that cannot hang
            return False
        self._count += 1
        prefix = f"moe_autotune/{self._count}"
        keys = [f"{prefix}/{rank}" for rank in range(self._group.size())]
        store.set(keys[self._group.rank()], str(vote))
        deadline_s = time.monotonic() + _PATIENCE_S
        while not self._has_silent_rank and not store.check(keys):
            time.sleep(_POLL_S)
            self._has_silent_rank = time.monotonic() > deadline_s
        is_unanimous = store.check(keys) and all(store.get(key) == b"True" for key in keys)
        first_count = store.compare_set(f"{prefix}/result", "", str(is_unanimous))
        return first_count == b"True"


def _tuning_tuner() -> Any:
    module = sys.modules.get("flashinfer.autotuner")
    tuner = module.AutoTuner.get() if module else None
    return tuner if tuner is not None and tuner.is_tuning_mode else None
