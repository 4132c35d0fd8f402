"""One device's meter, reached through the journal so that nothing is measured twice."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from moe_autotune.backends.space import Candidates
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.tactic import Tactic
from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.roofline import Roofline
from moe_autotune.measure.trial import Failure, Trial, WorkerError
from moe_autotune.planning.fit.buckets import ROUTING_SAMPLES
from moe_autotune.tuning.finals import MOST_ROUNDS, interleave
from moe_autotune.tuning.journal import Journal
from moe_autotune.workers.cluster import Slot
from moe_autotune.workers.outside_signals import tells_of_outside_signal

VARIES = "its output differs from run to run"


class MeterError(MoeAutotuneError):
    """The meter itself failed, through no tactic's fault."""

    def __init__(self, cause: WorkerError) -> None:
        super().__init__(str(cause))
        self.failure = cause.failure


class OutOfTimeError(MoeAutotuneError):
    """The time budget ended before a measurement that the journal lacks."""

    def __init__(self) -> None:
        super().__init__("the time budget ran out")


class JournaledMeter:
    def __init__(self, slot: Slot, workload: Workload, journal: Journal, limit_s: float, cpu_threads: int) -> None:
        self._worker = slot.make_worker(functools.partial(Meter, workload, slot.device))
        self._workload, self._journal = workload, journal
        self._limit_s = limit_s + workload.space.build_allowance_s()
        self.end_s = math.inf  # on the monotonic clock; no measurement starts after it
        self._recalled_failures: list[dict[str, Any]] = []
        self._conditions = {
            "backend": workload.space.name,
            "routing": str(workload.routing),
            "seed": workload.seed,
            "cpu_threads": cpu_threads,
            **workload.space.conditions(),
        }

    def start(self) -> None:
        try:
            self._worker.start()
        except WorkerError as error:
            raise MeterError(error) from None

    def close(self) -> None:
        self._worker.close()

    def require_time(self) -> None:
        if time.monotonic() >= self.end_s:
            raise OutOfTimeError

    def ask(self, method: str, *args: Any) -> Any:
        """A method of the meter that runs no tactic."""
        try:
            return self._call(method, *args)
        except WorkerError as error:
            raise MeterError(error) from None

    def candidates(self, tokens: int) -> Candidates:
        """Journaled where finding them is a measurement, so that a rerun starts from the same default."""
        if not self._workload.space.measures_candidates:
            return self.ask("candidates", tokens)
        key = self.key("candidates", tokens, [])
        if found := self._journal.find(key, Candidates):
            self._journal.count_reuse(key)
            return found[0]
        self.require_time()
        candidates = self.ask("candidates", tokens)
        if not candidates.doubt:
            self._journal.add(key, (candidates,))
        return candidates

    def roofline(self) -> Roofline:
        """Journaled as the time for a gigabyte and for a teraflop, so that a rerun writes the same cache."""

        def run() -> tuple[Trial, Trial]:
            rates = self.ask("roofline")
            return Trial(samples_us=(1e15 / rates.bytes_per_s,)), Trial(samples_us=(1e18 / rates.flops_per_s,))

        key = {**self.key("roofline", self._workload.max_tokens, []), "params": [{"bytes": 10**9}, {"flops": 10**12}]}
        read, multiply = self._journaled(key, run, is_free=True)
        return Roofline(bytes_per_s=1e15 / read.latency_us, flops_per_s=1e18 / multiply.latency_us)

    def forget_failures(self, tokens: int) -> bool:
        """Have the failures that earlier runs met in a bucket tried again. False if there were none."""
        forgotten = [self._journal.forget(key) for key in self._recalled_failures if key["tokens"][-1] == tokens]
        return any(forgotten)

    def has_screened(self, tactic: Tactic, tokens: int) -> bool:
        return self._recall(self.key("screen", tokens, [tactic]), count=False) is not None

    def screen(self, tactic: Tactic, tokens: int, best_us: float | None) -> Trial:
        """Check the tactic once and time it briefly."""
        return self._one(
            "screen", tokens, tactic, lambda: {"samples_us": self._call("screen", tactic, tokens, best_us)}
        )

    def verify(self, tactic: Tactic, sizes: tuple[int, ...]) -> Trial:
        """Check the tactic thoroughly at each size, and measure its peak memory at the last."""
        return self._one("verify", sizes, tactic, lambda: {"peak_bytes": self._call("verify", tactic, sizes)})

    def compare(self, tactics: Sequence[Tactic], tokens: int) -> tuple[Trial, ...]:
        """Time the tactics interleaved, the default first, on the search's routings."""

        def sample_us(tactic: Tactic, turn: int) -> float:
            return self._call("sample", tactic, tokens, turn % ROUTING_SAMPLES)

        return self._journaled(self.key("compare", tokens, tactics), lambda: interleave(tactics, sample_us))

    def confirm(self, tactics: Sequence[Tactic], tokens: int, most_rounds: int = MOST_ROUNDS) -> tuple[Trial, ...]:
        """As `compare`, with a fresh routing in each round."""

        def sample_us(tactic: Tactic, turn: int) -> float:
            return self._call("sample", tactic, tokens, ROUTING_SAMPLES + turn)

        key = self.key("confirm", tokens, tactics)
        return self._journaled(key, lambda: interleave(tactics, sample_us, most_rounds))

    def repeat(self, tactic: Tactic, tokens: int) -> Trial:
        """Replay the tactic on one input. The trial's reason is `VARIES` if the results were not all the same."""
        return self._one(
            "repeat", tokens, tactic, lambda: {"reason": "" if self._call("repeats", tactic, tokens) else VARIES}
        )

    def host_times(self, tactic: Tactic, tokens: int) -> Trial:
        """What calls outside a graph cost the host, once for each round of a duel."""
        return self._one(
            "host", tokens, tactic, lambda: {"samples_us": self._call("host_times", tactic, tokens, MOST_ROUNDS)}
        )

    def _one(self, step: str, tokens: int | tuple[int, ...], tactic: Tactic, measure: Callable[[], Any]) -> Trial:
        def run() -> tuple[Trial]:
            try:
                return (Trial(**measure()),)
            except WorkerError as error:
                return (Trial(failure=error.failure, reason=error.reason),)

        return self._journaled(self.key(step, tokens, [tactic]), run)[0]

    def key(self, step: str, tokens: int | tuple[int, ...], tactics: Sequence[Tactic]) -> dict[str, Any]:
        """What the journal knows a measurement on this meter by."""
        sizes = (tokens,) if isinstance(tokens, int) else tokens
        piece_tokens = self._workload.piece_tokens
        pieces = {"piece_tokens": piece_tokens} if piece_tokens and piece_tokens < max(sizes) else {}
        return {"step": step, "tokens": sizes, "params": [t.params for t in tactics], **self._conditions, **pieces}

    def _journaled(
        self, key: dict[str, Any], run: Callable[[], tuple[Trial, ...]], *, is_free: bool = False
    ) -> tuple[Trial, ...]:
        if (trials := self._recall(key)) is None:
            if not is_free:
                self.require_time()
            trials = run()
            if any(trial.failure is Failure.HANG for trial in trials):
                key = self._hang_key(key)
            self._journal.add(key, trials)
        return trials

    def _hang_key(self, key: dict[str, Any]) -> dict[str, Any]:
        """So that a longer limit gives the tactic another chance, as does a line from before hangs had to recur."""
        return {**key, "limit_s": self._limit_s, "attempts": 2}

    def _recall(self, key: dict[str, Any], *, count: bool = True) -> tuple[Trial, ...] | None:
        for each in (key, self._hang_key(key)):
            trials = self._journal.find(each)
            if not trials or not _complete(key, trials) or any(map(_is_of_the_moment, trials)):
                continue
            if count:
                self._journal.count_reuse(each)
                self._recalled_failures += [each] if trials[0].failure else []
            return trials
        return None

    def _call(self, method: str, *args: Any) -> Any:
        """A hang, or running out of memory, counts only if it recurs in a fresh worker."""
        met: set[Failure] = set()
        while True:
            try:
                return self._call_once(method, *args)
            except (WorkerError, MeterError) as error:
                if error.failure in met or error.failure not in (Failure.OUT_OF_MEMORY, Failure.HANG):
                    raise
                met.add(error.failure)

    def _call_once(self, method: str, *args: Any) -> Any:
        self.start()
        try:
            return self._worker.call(method, *args, limit_s=self._limit_s)
        except WorkerError as error:
            if error.failure is Failure.UNAVAILABLE:
                raise MeterError(error) from None
            raise


def _is_of_the_moment(trial: Trial) -> bool:
    """Whether its failure says more about that moment than about the tactic."""
    return trial.failure is Failure.OUT_OF_MEMORY or tells_of_outside_signal(trial.reason)


def _complete(key: dict[str, Any], trials: tuple[Trial, ...]) -> bool:
    """Whether a journal line, which somebody may have edited, holds what its step needs."""
    if len(trials) != len(key["params"]):
        return False
    if key["step"] in ("verify", "repeat") or trials[0].failure:
        return True
    rounds = len(trials[0].samples_us)
    return all(t.failure or (len(t.samples_us) == rounds > 0 and min(t.samples_us) > 0) for t in trials)
