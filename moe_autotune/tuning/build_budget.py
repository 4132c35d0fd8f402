"""The build budget: how many kernels a search may have compiled, since compiling is most of the time that it takes."""

import math
from collections.abc import Hashable, Iterable, Mapping

from moe_autotune.backends.space import Candidates, Space
from moe_autotune.core.tactic import Tactic

LEADERS_PER_STAGE = 8  # the candidates that are built whatever they cost


class BuildBudget:
    """For one device's buckets. Each bucket's leading candidates are paid for first, and the rest is shared evenly.

    It counts the builds that tactics need, and not those that the disk lacks, so a resumed run decides as before.
    """

    def __init__(self, space: Space, offered: Mapping[int, Candidates], max_trials: int | None) -> None:
        self._space = space
        self._leaders_per_stage = min((max_trials or math.inf) / 4, LEADERS_PER_STAGE)
        self._limit = space.builds_per_trial * max_trials if max_trials and space.compiles else math.inf
        self._buckets = sorted(offered)
        self._paid: set[Hashable] = set()
        for tokens, candidates in offered.items():
            self.spend([candidates.default, *self.leaders(candidates, tokens)], tokens)

    def leaders(self, candidates: Candidates, tokens: int) -> list[Tactic]:
        """What the bucket's search is likely to begin each stage with."""
        count = int(self._leaders_per_stage)
        changes = [change for stage in candidates.stages for change in stage[:count]]
        tactics = map(candidates.default.changed, changes)
        return [tactic for tactic in tactics if not self._space.rejects(tactic, tokens)]

    def cost(self, tactic: Tactic, tokens: int) -> int:
        """How many builds the tactic needs that are not paid for yet."""
        if self._limit == math.inf:
            return 0
        return len(set(self._space.builds(tactic, tokens)) - self._paid)

    def spend(self, tactics: Iterable[Tactic], tokens: int) -> None:
        for tactic in tactics:
            self._paid.update(self._space.builds(tactic, tokens))

    def spare(self, tokens: int) -> float:
        """The bucket's share of what is left."""
        buckets_left = len(self._buckets) - self._buckets.index(tokens)
        return max(self._limit - len(self._paid), 0) / buckets_left
