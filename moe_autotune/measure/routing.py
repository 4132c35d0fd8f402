"""Seeded, realistic routing over the global experts, arranged so that the timed rank is the busiest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import digest
from moe_autotune.planning.fit.buckets import ROUTING_SAMPLES

DEFAULT_EXPONENT = 0.5  # the busiest of 128 experts then gets about five times the mean load
_MOST_DRAWN_TOKENS = 2**16  # to pick one rank's tokens from; a larger call repeats them
_ROWS_AT_ONCE = 1024  # bounds the [rows, experts] table of random keys
_POOL_TOKENS = 2**14  # that fresh routings draw from
_FIRST_FRESH_SEED = 2**31  # far from the search's. Torch's CPU generator keeps 32 bits of a seed.


@dataclass(frozen=True)
class Routing:
    """A recorded trace if there is one; else a power law over the experts' ranks, or with no exponent balanced."""

    exponent: float | None = DEFAULT_EXPONENT
    trace: tuple[tuple[int, ...], ...] = ()  # each token's expert ids

    def __str__(self) -> str:
        if self.trace:
            return self._trace_name
        return "balanced" if self.exponent is None else f"power-law:{self.exponent:g}"

    @cached_property
    def _trace_name(self) -> str:
        """Hashed once: a sweep names its routing in every row."""
        return f"trace of {len(self.trace)} tokens ({digest(self.trace)})"

    @cached_property
    def _first_of_each_kind(self) -> list[int]:
        """The positions in the trace that can be the first to be wrong for a problem."""
        first: dict[tuple[int, int, int], int] = {}
        for position, ids in enumerate(self.trace):
            first.setdefault((len(ids), len(set(ids)), max(ids)), position)
        return list(first.values())

    def check(self, problem: Problem) -> None:
        for position in self._first_of_each_kind:
            number, ids = position + 1, self.trace[position]
            if len(ids) != problem.top_k or len(set(ids)) != len(ids) or max(ids) >= problem.num_experts:
                raise InputError(
                    f"Token {number} of the routing trace has experts {list(ids)}, but this model takes "
                    f"{problem.top_k} different ids below {problem.num_experts}. Record the trace on this model."
                )


def route(problem: Problem, routing: Routing, tokens: int, seed: int, *, from_pool: bool = False) -> Tensor:
    """Global expert ids, int32 [tokens, k] on the CPU. The problem's first rank gets the most rows.

    `from_pool` makes a power law's tokens some ten times as fast, for callers that need many routings.
    """
    if not problem.only_local_tokens:
        return _route_all(problem, routing, tokens, seed, from_pool)
    # The busiest rank is in at least its share of the tokens, so this many hold enough for it.
    ids = _route_all(problem, routing, min(tokens * problem.ep_size, _MOST_DRAWN_TOKENS), seed, from_pool)
    first = problem.first_expert(problem.ep_ranks[0])
    is_local = (ids >= first) & (ids < first + problem.num_local_experts)
    sent = ids[is_local.any(1)] if is_local.any() else ids
    return sent[torch.arange(tokens) % len(sent)]


def _route_all(problem: Problem, routing: Routing, tokens: int, seed: int, from_pool: bool) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    if routing.trace:
        start = int(torch.randint(len(routing.trace), (), generator=generator))
        length = len(routing.trace)
        needed = [routing.trace[(start + step) % length] for step in range(min(tokens, length))]
        ids = torch.tensor(needed)[torch.arange(tokens) % length]
    elif routing.exponent is None:
        ids = _balanced(problem, tokens, generator)
    elif from_pool:
        rows = torch.randint(_POOL_TOKENS, (tokens,), generator=generator)
        renamed = torch.randperm(problem.num_experts, generator=generator)
        ids = renamed[_pool(problem, routing.exponent)[rows]]
    else:
        ids = _power_law(problem, routing.exponent, tokens, generator)
    return _busiest_first(problem, ids).int()


def routing_turns(problem: Problem, routing: Routing, tokens: int, seed: int) -> Iterator[Tensor]:
    """The few routings that a search takes turns with."""
    return (route(problem, routing, tokens, seed * ROUTING_SAMPLES + turn) for turn in range(ROUTING_SAMPLES))


def fresh_routing(problem: Problem, routing: Routing, tokens: int, turn: int, seed: int) -> Tensor:
    """A routing that the search never saw, and another for each turn: what chose a winner must not also confirm it."""
    return route(problem, routing, tokens, _FIRST_FRESH_SEED + seed * 1009 + turn, from_pool=True)


@lru_cache(maxsize=1)
def _pool(problem: Problem, exponent: float) -> Tensor:
    return _power_law(problem, exponent, _POOL_TOKENS, torch.Generator().manual_seed(_FIRST_FRESH_SEED - 1))


def _balanced(problem: Problem, tokens: int, generator: torch.Generator) -> Tensor:
    # Dealt to the ranks in turn, so that a batch too small to reach every expert still loads them evenly.
    ranks = torch.arange(problem.num_experts).tensor_split(problem.ep_size)
    shuffled = [own[torch.randperm(len(own), generator=generator)] for own in ranks]
    experts = torch.cat(shuffled)[torch.cat([torch.arange(len(own)) for own in ranks]).argsort(stable=True)]
    ids = experts[torch.arange(tokens * problem.top_k) % problem.num_experts].view(tokens, -1)
    return ids[torch.randperm(tokens, generator=generator)]


def _power_law(problem: Problem, exponent: float, tokens: int, generator: torch.Generator) -> Tensor:
    popularity = (torch.randperm(problem.num_experts, generator=generator) + 1.0) ** -exponent
    counts = [min(_ROWS_AT_ONCE, tokens - start) for start in range(0, tokens, _ROWS_AT_ONCE)]
    return torch.cat([popularity.expand(n, -1).multinomial(problem.top_k, generator=generator) for n in counts])


def _busiest_first(problem: Problem, ids: Tensor) -> Tensor:
    """Swap the busiest rank's experts with the first rank's: a step takes as long as its slowest rank."""
    count, low = problem.num_local_experts, problem.first_expert(problem.ep_ranks[0])
    loads = torch.bincount(ids.flatten(), minlength=problem.num_experts)[low : low + count * len(problem.ep_ranks)]
    busiest = low + count * int(loads.view(-1, count).sum(1).argmax())
    renamed = torch.arange(problem.num_experts)
    renamed[low : low + count] = torch.arange(busiest, busiest + count)
    renamed[busiest : busiest + count] = torch.arange(low, low + count)
    return renamed[ids]
