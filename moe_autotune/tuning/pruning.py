"""Drops the candidates whose compiled kernels cannot win, before any is timed."""

from collections.abc import Iterable

from moe_autotune.backends.space import Space
from moe_autotune.core.tactic import Tactic
from moe_autotune.measure.trial import Failure, WorkerError
from moe_autotune.tuning.settings import Settings
from moe_autotune.workers.cluster import Slot
from moe_autotune.workers.compile_pool import CompilePool

_HARMLESS_SPILL_BYTES = 32  # a few values, which a compiler keeps outside the main loop
_HARMLESS_BLACKWELL_SPILL_BYTES = 256  # a tenth of the FP8 winners that vLLM publishes for B200 spill about 150


class Pruner:
    """It objects to nothing where the backend has no compiler, or the slot no workers for one."""

    def __init__(self, space: Space, slot: Slot, settings: Settings) -> None:
        self._space, self._keeps_spills = space, settings.max_trials is None
        wanted = space.compiles and slot.compile_workers
        self._pool = CompilePool(space, slot, settings.trial_limit_s) if wanted else None

    def prepare(self, tactics: Iterable[Tactic], tokens: int, *, later: bool = False) -> None:
        """Start compiling tactics that are about to be timed, or with `later`, let idle workers do so."""
        if self._pool:
            self._pool.request(tactics, tokens, later=later)

    def objection(self, tactic: Tactic, default: Tactic, tokens: int) -> str | None:
        """Why the tactic is not worth a trial. Waits for its compilation."""
        if not (pool := self._pool):
            return None
        harmless_bytes = (
            _HARMLESS_BLACKWELL_SPILL_BYTES if self._space.device.has_tensor_memory else _HARMLESS_SPILL_BYTES
        )
        try:
            allowed_spill_bytes = max(pool.result(default, tokens).spill_bytes, harmless_bytes)
        except WorkerError:  # the default is known to run, so the fault is the pool's: trials compile for themselves
            self._pool = None
            pool.close()
            return None
        try:
            compiled = pool.result(tactic, tokens)
        except WorkerError as error:
            return None if error.failure is Failure.UNAVAILABLE else f"did not compile ({error})"
        if compiled.shared_bytes > (limit := self._space.device.shared_bytes):
            return f"needs {compiled.shared_bytes:,} bytes of shared memory, and the device has {limit:,}"
        if compiled.spill_bytes > allowed_spill_bytes and not self._keeps_spills:
            return f"spills {compiled.spill_bytes:,} bytes of registers"
        return None

    def close(self) -> None:
        if pool := self._pool:
            pool.close()
