"""Search: which of a bucket's candidates to time. It sees only candidates and a `measure` callable."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from moe_autotune.backends.space import Candidates
from moe_autotune.tactic import Params, Tactic
from moe_autotune.tuning.build_budget import LEADERS_PER_STAGE
from moe_autotune.tuning.surrogate import Surrogate

# Times a batch of tactics in order, so that their compilation can overlap. It yields a latency in microseconds,
# infinity for a tactic that failed, or None for one dropped without timing. Stopping short ends the search.
Measure = Callable[[Sequence[Tactic]], Iterator[float | None]]

_BATCH = 4
_WHOLE_STAGE_BATCH = 32
_MOST_FROM_PRIOR = 12  # trials taken down a stage's own order before the surrogate has a say
_NEIGHBOUR_LEADERS = 4
_PROPOSALS_PER_TRIAL = 2  # bounds compilation where most candidates are pruned


@dataclass
class Experience:
    """What the buckets searched so far have to tell the next."""

    leaders: list[Tactic] = field(default_factory=list)  # the neighbouring bucket's best, in order
    timed: Counter[frozenset[object]] = field(default_factory=Counter)  # how often each change was proposed
    failed: set[frozenset[object]] = field(default_factory=set)  # changes that broke a tactic which worked


@dataclass(frozen=True)
class Allowance:
    """The builds that the surrogate's guesses may cause in one bucket. A stage's leaders are timed at any cost."""

    builds: float = math.inf
    cost: Callable[[Tactic], int] = lambda tactic: 0  # in builds that nothing measured so far has needed


def search(
    candidates: Candidates,
    measure: Measure,
    max_trials: int | None,
    allows: Callable[[Tactic], bool] = lambda tactic: True,
    experience: Experience | None = None,
    allowance: Allowance | None = None,
) -> dict[Tactic, float]:
    """The latency of each tactic that ran, in at most `max_trials` timings; None tries every stage whole."""
    experience, allowance = experience or Experience(), allowance or Allowance()
    return _Search(candidates, measure, max_trials or math.inf, allows, experience, allowance).run()


@dataclass
class _Search:
    candidates: Candidates
    measure: Measure
    max_trials: float
    allows: Callable[[Tactic], bool]
    experience: Experience
    allowance: Allowance
    latencies_us: dict[Tactic, float] = field(default_factory=dict)  # infinite for failed and dropped tactics
    failed: set[Tactic] = field(default_factory=set)
    trials: int = 0
    builds: int = 0
    stopped: bool = False

    def run(self) -> dict[Tactic, float]:
        stages, leaders = self.candidates.stages, self.experience.leaders
        # With several stages, whole tactics from next door would add to the n1 + n2 of an exhaustive search.
        whole = [] if self.max_trials == math.inf else leaders[: 1 if self.candidates.opaque else _NEIGHBOUR_LEADERS]
        self._time([self.candidates.default, *whole], self.max_trials)
        for index, stage in enumerate(stages):
            left = self.max_trials - self.trials
            later = sum(min(len(other), left / (len(stages) - index)) for other in stages[index + 1 :])
            long_stages = sum(len(other) > LEADERS_PER_STAGE for other in stages[index:])
            builds = (self.allowance.builds - self.builds) / max(long_stages, 1)
            self._search_stage(stage, self.max_trials - later, self.builds + builds)
        ran = {tactic: latency for tactic, latency in self.latencies_us.items() if latency < math.inf}
        self.experience.leaders = sorted(ran, key=ran.__getitem__) or leaders
        return ran

    def _search_stage(self, changes: Sequence[Params], until_trials: float, until_builds: float) -> None:
        base = min(self.latencies_us, key=self.latencies_us.__getitem__, default=self.candidates.default)
        changes = [c for c in changes if _key(c) not in self.experience.failed and self.allows(base.changed(c))]
        room = until_trials - self.trials
        if self.candidates.opaque:
            changes = self._by_experience(changes, room)
        tactics = [base.changed(change) for change in changes]
        modelled = not self.candidates.opaque and len(tactics) > room
        surrogate = Surrogate(changes) if modelled else None
        positions = {tactic: index for index, tactic in enumerate(tactics)}
        is_short_of_builds = until_builds - self.builds < room
        prior_until = self.trials + min(room / 2, LEADERS_PER_STAGE if is_short_of_builds else _MOST_FROM_PRIOR)
        most_proposals = len(self.latencies_us) + _PROPOSALS_PER_TRIAL * room
        while not self.stopped and self.trials + 1 <= until_trials and len(self.latencies_us) < most_proposals:
            if surrogate and self.trials >= prior_until:
                known_us = {positions[t]: us for t, us in self.latencies_us.items() if t in positions}
                ranked = (tactics[index] for index in surrogate.ranking(known_us))
                batch = self._affordable(ranked, until_trials - self.trials, until_builds - self.builds)
            else:
                batch = list(islice(self._untried(tactics), _BATCH if modelled else _WHOLE_STAGE_BATCH))
            if not batch:
                break
            self._time(batch, until_trials)
        self.experience.timed.update(_key(c) for c, t in zip(changes, tactics, strict=True) if t in self.latencies_us)
        if base not in self.failed:
            self.experience.failed.update(_key(c) for c, t in zip(changes, tactics, strict=True) if t in self.failed)

    def _untried(self, tactics: Iterable[Tactic]) -> Iterator[Tactic]:
        return (tactic for tactic in tactics if tactic not in self.latencies_us)

    def _affordable(self, ranked: Iterable[Tactic], trials_left: float, builds_left: float) -> list[Tactic]:
        """The next batch. New builds come last, when the surrogate knows most, so few batches wait for the compiler."""
        cost = self.allowance.cost
        untried = self._untried(ranked)
        best = list(islice(untried, _BATCH))
        dearest = max(map(cost, best), default=0)
        if dearest * trials_left > builds_left:
            built = (tactic for tactic in chain(best, untried) if not cost(tactic))
            trials_to_keep = builds_left // dearest
            count = min(math.ceil(trials_left - trials_to_keep), _BATCH)
            if batch := list(islice(built, count)):
                return batch
        batch = []
        for tactic in best:
            if cost(tactic) <= builds_left:
                builds_left -= cost(tactic)
                batch.append(tactic)
        self.builds += sum(map(cost, batch))
        return batch

    def _by_experience(self, changes: list[Params], room: float) -> list[Params]:
        """Labels cannot be modelled. Take those that led next door, then those that earlier buckets tried least."""
        names = dict.fromkeys(name for change in changes for name in change)
        led = dict.fromkeys(_key({name: t.params[name] for name in names}) for t in self.experience.leaders)
        place = {key: index for index, key in enumerate(led) if index < room / 3}
        return sorted(changes, key=lambda c: (place.get(_key(c), math.inf), self.experience.timed[_key(c)]))

    def _time(self, tactics: Sequence[Tactic], until_trials: float) -> None:
        batch = [tactic for tactic in dict.fromkeys(tactics) if self.allows(tactic)]
        batch = batch[: int(min(until_trials - self.trials, len(batch)))]
        for tactic, latency_us in zip(batch, self.measure(batch), strict=False):
            self.latencies_us[tactic] = math.inf if latency_us is None else latency_us
            self.trials += latency_us is not None
            if latency_us == math.inf:
                self.failed.add(tactic)
        self.stopped |= any(tactic not in self.latencies_us for tactic in batch)


def _key(change: Params) -> frozenset[object]:
    return frozenset(change.items())
