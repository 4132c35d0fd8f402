"""Search: which of a bucket's candidates to time. It sees only candidates and a `measure` callable."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from moe_autotune.backends.space import Candidates
from moe_autotune.core.tactic import Params, Tactic
from moe_autotune.tuning.build_budget import LEADERS_PER_STAGE
from moe_autotune.tuning.surrogate import Surrogate

# Times a batch of tactics in order, so that their compilation can overlap. It yields a latency in microseconds,
# infinity for a tactic that failed, or None for one dropped without timing. Stopping short ends the search.
Measure = Callable[[Sequence[Tactic]], Iterator[float | None]]
Stage = Sequence[Params]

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


@dataclass
class Search:
    candidates: Candidates
    measure: Measure
    max_trials: float  # infinity tries every stage whole
    allows: Callable[[Tactic], bool] = lambda tactic: True
    experience: Experience = field(default_factory=Experience)
    spare_builds: float = math.inf  # for the surrogate's guesses; a stage's leaders are timed at any cost
    cost: Callable[[Tactic], int] = lambda tactic: 0  # in builds that nothing measured so far has needed
    latencies_us: dict[Tactic, float] = field(default_factory=dict)  # infinite for failed and dropped tactics
    failed: set[Tactic] = field(default_factory=set)
    trials: int = 0
    builds: int = 0
    stopped: bool = False

    def run(self) -> dict[Tactic, float]:
        """The latency of each tactic that ran, in at most `max_trials` timings."""
        self._time([self.candidates.default, *self._neighbours()], self.max_trials)
        stages = self.candidates.stages
        for index, stage in enumerate(stages):
            until_trials = self.max_trials - self._trials_for_later(stages[index:])
            until_builds = self.builds + self._share_of_builds(stages[index:])
            self._search_stage(stage, until_trials, until_builds)
        ran = {tactic: latency_us for tactic, latency_us in self.latencies_us.items() if latency_us < math.inf}
        if ran:
            self.experience.leaders = sorted(ran, key=ran.__getitem__)
        return ran

    def _neighbours(self) -> list[Tactic]:
        """The best tactics of the bucket below."""
        if self.max_trials == math.inf:  # they would add to the n1 + n2 trials of an exhaustive search
            return []
        count = 1 if self.candidates.opaque else _NEIGHBOUR_LEADERS
        return self.experience.leaders[:count]

    def _trials_for_later(self, stages_left: Sequence[Stage]) -> float:
        """Each stage after the first keeps an even share of the trials, or as many as it has candidates."""
        even_share = (self.max_trials - self.trials) / len(stages_left)
        return sum(min(len(stage), even_share) for stage in stages_left[1:])

    def _share_of_builds(self, stages_left: Sequence[Stage]) -> float:
        long_stages = sum(len(stage) > LEADERS_PER_STAGE for stage in stages_left)
        return (self.spare_builds - self.builds) / max(long_stages, 1)

    def _search_stage(self, stage: Stage, until_trials: float, until_builds: float) -> None:
        base = min(self.latencies_us, key=self.latencies_us.__getitem__, default=self.candidates.default)
        room = until_trials - self.trials
        changes = [change for change in stage if self._is_open(base, change)]
        if self.candidates.opaque:
            changes = self._by_experience(changes, room)
        tactics = [base.changed(change) for change in changes]
        needs_model = not self.candidates.opaque and len(tactics) > room
        surrogate = Surrogate(changes) if needs_model else None
        self._time_stage(tactics, surrogate, until_trials, until_builds)
        for change, tactic in zip(changes, tactics, strict=True):
            if tactic in self.latencies_us:
                self.experience.timed[_key(change)] += 1
            if tactic in self.failed and base not in self.failed:
                self.experience.failed.add(_key(change))

    def _is_open(self, base: Tactic, change: Params) -> bool:
        return _key(change) not in self.experience.failed and self.allows(base.changed(change))

    def _time_stage(
        self, tactics: list[Tactic], surrogate: Surrogate | None, until_trials: float, until_builds: float
    ) -> None:
        """First in the stage's own order, and then, if there is a surrogate, in the order that it gives."""
        room = until_trials - self.trials
        is_short_of_builds = until_builds - self.builds < room
        from_prior = LEADERS_PER_STAGE if is_short_of_builds else _MOST_FROM_PRIOR
        prior_until = self.trials + min(room / 2, from_prior)
        most_proposals = len(self.latencies_us) + _PROPOSALS_PER_TRIAL * room
        positions = {tactic: index for index, tactic in enumerate(tactics)}
        while not self.stopped and self.trials + 1 <= until_trials and len(self.latencies_us) < most_proposals:
            if surrogate and self.trials >= prior_until:
                order = surrogate.ranking(self._known_us(positions))
                ranked = (tactics[index] for index in order)
                batch = self._affordable(ranked, until_trials - self.trials, until_builds - self.builds)
            else:
                size = _BATCH if surrogate else _WHOLE_STAGE_BATCH
                batch = list(islice(self._untried(tactics), size))
            if not batch:
                break
            self._time(batch, until_trials)

    def _known_us(self, positions: dict[Tactic, int]) -> dict[int, float]:
        timed = [tactic for tactic in self.latencies_us if tactic in positions]
        return {positions[tactic]: self.latencies_us[tactic] for tactic in timed}

    def _untried(self, tactics: Iterable[Tactic]) -> Iterator[Tactic]:
        return (tactic for tactic in tactics if tactic not in self.latencies_us)

    def _affordable(self, ranked: Iterable[Tactic], trials_left: float, builds_left: float) -> list[Tactic]:
        """The next batch. New builds come last, when the surrogate knows most, so few batches wait for the compiler."""
        cost = self.cost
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
        names = {name for change in changes for name in change}
        places: dict[frozenset[object], int] = {}
        for leader in self.experience.leaders:
            if len(places) < room / 3:
                own_values = {name: leader.params[name] for name in names}
                places.setdefault(_key(own_values), len(places))

        def rank(change: Params) -> tuple[float, int]:
            key = _key(change)
            return places.get(key, math.inf), self.experience.timed[key]

        return sorted(changes, key=rank)

    def _time(self, tactics: Sequence[Tactic], until_trials: float) -> None:
        batch = [tactic for tactic in dict.fromkeys(tactics) if self.allows(tactic)]
        count = min(until_trials - self.trials, len(batch))
        batch = batch[: int(count)]
        for tactic, latency_us in zip(batch, self.measure(batch), strict=False):
            self.latencies_us[tactic] = math.inf if latency_us is None else latency_us
            self.trials += latency_us is not None
            if latency_us == math.inf:
                self.failed.add(tactic)
        self.stopped |= any(tactic not in self.latencies_us for tactic in batch)


def _key(change: Params) -> frozenset[object]:
    return frozenset(change.items())
