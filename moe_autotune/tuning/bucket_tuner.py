"""Tunes neighbouring buckets on one meter: find a working default, search, hold the finals, verify."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from moe_autotune.backends.space import Candidates, Space
from moe_autotune.cache import Winner
from moe_autotune.core.errors import MoeAutotuneError
from moe_autotune.core.faster import Gain, paired_gain
from moe_autotune.core.tactic import Tactic
from moe_autotune.measure.trial import Failure, Trial
from moe_autotune.tuning.build_budget import BuildBudget
from moe_autotune.tuning.finals import MOST_ROUNDS, finalists, podium, wins_whole_bucket
from moe_autotune.tuning.journaled_meter import VARIES, JournaledMeter, OutOfTimeError
from moe_autotune.tuning.pruning import Pruner
from moe_autotune.tuning.search import Experience, Search
from moe_autotune.tuning.settings import Settings

_MOST_DEFAULTS_TRIED = 6
# A tactic that is this slow, and this far behind, would spend seconds on losing each larger bucket too.
_HOPELESS_US = 250_000
_HOPELESS_RATIO = 1.5
_LOW_END_ROUNDS = MOST_ROUNDS // 2


class BucketError(MoeAutotuneError):
    """A bucket has no tactic that works."""

    def __init__(self, tokens: int, failure: Failure, reason: str) -> None:
        super().__init__(f"{failure}: {reason}")
        self.tokens = tokens
        self.failure = failure


@dataclass(frozen=True)
class Fault:
    """A trial that rules a tactic out."""

    tokens: int
    tactic: Tactic
    failure: Failure
    reason: str

    @property
    def discredits(self) -> bool:
        """Whether the tactic may win in no bucket at all: what failed once at one size can fail at another."""
        return self.failure not in (Failure.PRUNED, Failure.OUT_OF_MEMORY)


@dataclass(frozen=True)
class Bucket:
    """A bucket whose default is known to work."""

    sizes: tuple[int, ...]  # its two ends
    candidates: Candidates
    winner: Winner  # the default, until something beats it

    @property
    def tokens(self) -> int:
        return self.sizes[-1]

    @property
    def low_end(self) -> int:
        """The smallest batch at which a winner is timed. Buckets far apart are chosen for their tops alone."""
        return max(self.sizes[0], self.tokens // 2 + 1)


class BucketTuner:
    def __init__(
        self, space: Space, meter: JournaledMeter, pruner: Pruner, settings: Settings, faults: list[Fault]
    ) -> None:
        """`faults` holds what is known to have failed, and gains what fails here."""
        self._space = space
        self._meter = meter
        self._pruner = pruner
        self._settings = settings
        self._faults = faults
        self._excluded = {fault.tactic for fault in faults if fault.discredits}
        self._experience = Experience()
        self.cut_short: list[int] = []  # the buckets whose search was stopped early

    def open_bucket(self, sizes: tuple[int, ...], candidates: Candidates) -> Bucket:
        """Time and verify the default; where it fails or is denied, the first candidate that works takes its place."""
        tokens = sizes[-1]
        allowed = (tactic for tactic in _possible_defaults(candidates) if self._allows(tactic, tokens))
        error = BucketError(tokens, Failure.ERROR, "every tactic is denied, or failed at another size")
        for tactic in itertools.islice(allowed, _MOST_DEFAULTS_TRIED):
            timed = self._meter.screen(tactic, tokens, None)
            verified = timed if timed.failure else self._verify(tactic, sizes, default=tactic)
            if not verified.failure:
                winner = self._winner(tactic, timed, verified, tokens)
                return Bucket(sizes, replace(candidates, default=tactic), winner)
            self._record(tactic, tokens, verified)
            error = BucketError(tokens, verified.failure, verified.reason)
            if verified.failure is Failure.OUT_OF_MEMORY:
                break
        raise error

    def tune(self, bucket: Bucket, budget: BuildBudget, deadline_s: float) -> Winner:
        """The search stops at the deadline. What it found by then goes to the finals, if the meter has time left."""
        try:
            latencies_us = self._search(bucket, budget, deadline_s)
            return self._hold_finals(bucket, finalists(latencies_us, bucket.candidates.default), budget)
        except OutOfTimeError:
            self.cut_short.append(bucket.tokens)
            return bucket.winner

    def _hold_finals(self, bucket: Bucket, challengers: list[Tactic], budget: BuildBudget) -> Winner:
        tokens = bucket.tokens
        default = bucket.candidates.default
        if not challengers:
            return bucket.winner
        baseline, *others = self._meter.confirm([default, *challengers], tokens)
        trials = dict(zip(challengers, others, strict=True))
        for tactic, trial in [(default, baseline), *trials.items()]:
            self._record(tactic, tokens, trial)
        if baseline.failure is Failure.OUT_OF_MEMORY:
            raise BucketError(tokens, baseline.failure, baseline.reason)
        if baseline.failure:
            return bucket.winner  # now discredited, so the caller tunes again without it
        for tactic, gain in podium(trials, baseline).items():
            budget.spend([tactic], bucket.sizes[0])
            verified = self._verify(tactic, bucket.sizes, default)
            self._record(tactic, tokens, verified)
            if not verified.failure and self._holds_at_low_end(tactic, gain, bucket):
                winner = replace(bucket.winner, params=tactic.params, peak_bytes=verified.peak_bytes)
                return _as_confirmed(winner, trials[tactic], gain)
        return _as_confirmed(bucket.winner, baseline, paired_gain(baseline.samples_us, baseline.samples_us))

    def _verify(self, tactic: Tactic, sizes: tuple[int, ...], default: Tactic) -> Trial:
        verified = self._meter.verify(tactic, sizes)
        return verified if verified.failure else self._variation(tactic, sizes[-1], default) or verified

    def _variation(self, tactic: Tactic, tokens: int, default: Tactic) -> Trial | None:
        """A failed trial, if the tactic is less repeatable than it has to be."""
        must_repeat = self._space.must_repeat(tactic)
        is_free_to_vary = tactic == default or self._settings.allows_varying
        if must_repeat is False or (must_repeat is None and is_free_to_vary):
            return None
        trial = self._meter.repeat(tactic, tokens)
        if trial.reason != VARIES:
            return trial if trial.failure else None
        if must_repeat:
            return Trial(failure=Failure.WRONG_RESULT, reason=f"at {tokens} tokens, {VARIES}")
        if self._meter.repeat(default, tokens).reason == VARIES:
            return None
        return Trial(failure=Failure.PRUNED, reason=f"{VARIES}, and the default's does not")

    def _holds_at_low_end(self, tactic: Tactic, top: Gain, bucket: Bucket) -> bool:
        tokens = bucket.low_end
        if tokens == bucket.tokens:
            return True
        default = bucket.candidates.default
        if self._space.engines:  # an engine's table has rows between our buckets
            own_row = self._meter.candidates(tokens).default
            default = own_row if self._allows(own_row, tokens) else default
        if tactic == default:
            return True
        baseline, trial = self._meter.confirm([default, tactic], tokens, _LOW_END_ROUNDS)
        self._record(tactic, bucket.tokens, trial)
        if baseline.failure or trial.failure:
            return False
        return wins_whole_bucket(top, paired_gain(baseline.samples_us, trial.samples_us))

    def _search(self, bucket: Bucket, budget: BuildBudget, deadline_s: float) -> dict[Tactic, float]:
        tokens = bucket.tokens
        default = bucket.candidates.default
        best_us = bucket.winner.latency_us

        def measure(tactics: Sequence[Tactic]) -> Iterator[float | None]:
            nonlocal best_us
            new = [tactic for tactic in tactics if not self._meter.has_screened(tactic, tokens)]
            budget.spend(tactics, tokens)
            self._pruner.prepare(new, tokens)
            for tactic in tactics:
                if tactic in new and time.monotonic() >= deadline_s:
                    self.cut_short.append(tokens)
                    return
                if tactic in new and (reason := self._pruner.objection(tactic, default, tokens)):
                    self._record(tactic, tokens, Trial(failure=Failure.PRUNED, reason=reason))
                    yield None
                    continue
                trial = self._meter.screen(tactic, tokens, best_us)
                is_leader = not trial.failure and trial.latency_us < best_us
                if is_leader and self._space.must_repeat(tactic) is None:  # or it would steer the rest of the search
                    trial = self._variation(tactic, tokens, default) or trial
                self._record(tactic, tokens, trial)
                latency_us = math.inf if trial.failure else trial.latency_us
                best_us = min(best_us, latency_us)
                yield latency_us

        max_trials = self._settings.max_trials or math.inf
        if not self._settings.searches and any(bucket.candidates.stages):
            self.cut_short.append(tokens)
        allows = functools.partial(self._allows, tokens=tokens)
        cost = functools.partial(budget.cost, tokens=tokens)
        search = Search(bucket.candidates, measure, max_trials, allows, self._experience, budget.spare(tokens), cost)
        latencies_us = search.run()
        hopeless_us = max(_HOPELESS_US, _HOPELESS_RATIO * best_us) if max_trials < math.inf else math.inf
        self._excluded.update(tactic for tactic, latency_us in latencies_us.items() if latency_us > hopeless_us)
        return {tactic: latency_us for tactic, latency_us in latencies_us.items() if latency_us <= hopeless_us}

    def _allows(self, tactic: Tactic, tokens: int) -> bool:
        return not (tactic in self._excluded or self._settings.denies(tactic) or self._space.rejects(tactic, tokens))

    def _record(self, tactic: Tactic, tokens: int, trial: Trial) -> None:
        if trial.failure:
            fault = Fault(tokens, tactic, trial.failure, trial.reason)
            self._faults.append(fault)
            if fault.discredits:
                self._excluded.add(tactic)

    def _winner(self, tactic: Tactic, timed: Trial, verified: Trial, tokens: int) -> Winner:
        return Winner(
            tokens=tokens,
            params=tactic.params,
            latency_us=timed.latency_us,
            spread_us=timed.spread_us,
            default_params=tactic.params,
            default_latency_us=timed.latency_us,
            workspace_bytes=self._space.workspace_bytes(tokens),
            peak_bytes=verified.peak_bytes,
        )


def _as_confirmed(winner: Winner, trial: Trial, gain: Gain) -> Winner:
    """With its times from the finals."""
    return replace(
        winner,
        latency_us=round(gain.challenger_us, 4),
        spread_us=trial.spread_us,
        default_latency_us=round(gain.baseline_us, 4),
        routing_us=tuple(round(sample_us, 3) for sample_us in trial.samples_us),
    )


def _possible_defaults(candidates: Candidates) -> Iterator[Tactic]:
    """The default, then each stage's first change to it, then each stage's second, and so on."""
    yield candidates.default
    for changes in itertools.zip_longest(*candidates.stages):
        for change in filter(None, changes):
            yield candidates.default.changed(change)
