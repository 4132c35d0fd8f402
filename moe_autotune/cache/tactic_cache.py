"""The tactic cache: each backend's winners for one problem in one environment."""

import os
import statistics
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from moe_autotune.backends import find_backend, make_space
from moe_autotune.backends.space import Space
from moe_autotune.cache.cache_file import CacheFile, damage_error
from moe_autotune.cache.result import BackendResult, Winner
from moe_autotune.core.buckets import MAX_TOKENS, bucket_index
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.files import write_atomically
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import NOT_RECORDED, from_record
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.versions import OUR_KERNELS, installed_versions

# Inside an engine our kernels serve only where they beat its own, so their results mean nothing without these.
_RIVALS = {"triton": ("vllm_triton", "sglang_triton")}


class Unread(NamedTuple):
    """A backend's results that this release cannot use, most likely because a later one wrote them."""

    record: Any
    reason: str


@dataclass(frozen=True, kw_only=True)
class TacticCache:
    """Each backend's winners for one problem in one environment."""

    problem: Problem
    environment: Environment
    recommended: str  # the backend that `lookup` answers for
    backends: Mapping[str, BackendResult]
    unread: Mapping[str, Unread] = field(default_factory=dict, compare=False, repr=False, metadata=NOT_RECORDED)

    def __post_init__(self) -> None:
        if self.recommended not in self.backends:
            raise InputError(f"the recommended backend, {self.recommended!r:.60}, has no results")
        for backend, result in self.backends.items():
            _check_result(self.space(backend), result, self.environment)
        # `bucket_index` without its call: dropping the top edge clamps larger batches to the top bucket.
        self._edges: tuple[int, ...]
        self._tactics: tuple[Tactic, ...]
        object.__setattr__(self, "_edges", self.buckets[:-1])
        object.__setattr__(self, "_tactics", self.tactics(self.recommended))

    def lookup(self, num_tokens: int) -> Tactic:
        """The tactic of the next bucket up, or of the top bucket for a larger batch."""
        return self._tactics[bisect_left(self._edges, num_tokens)]

    @property
    def buckets(self) -> tuple[int, ...]:
        """The recommended backend's buckets."""
        return self.backends[self.recommended].buckets

    def tactics(self, backend: str) -> tuple[Tactic, ...]:
        """A backend's winners, in bucket order. The default stands in for one that our kernels no longer take."""
        if backend in self.unread:
            raise CacheError(f"The cache's {backend} results cannot be read: {self.unread[backend].reason}.")
        if backend not in self.backends:
            raise CacheError(f"The cache has no {backend} results, only {', '.join(self.backends)}. Tune that backend.")
        space = self.space(backend)
        winners = self.backends[backend].winners
        return tuple(space.default(w.tokens) if _objection(space, w) else Tactic(backend, w.params) for w in winners)

    def space(self, backend: str) -> Space:
        return make_space(backend, self.problem, self.environment.device)

    def only(self, backend: str) -> "TacticCache":
        """The cache cut down to one backend, which is then the recommended one, and any that it must beat."""
        rivals = [name for name in _RIVALS.get(backend, ()) if name in self.backends]
        backends = {name: self.backends[name] for name in (backend, *rivals)}
        return replace(self, recommended=backend, backends=backends, unread={})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TacticCache":
        """Read a cache file. Raises `CacheError`, naming the file, if it is missing or no backend can be read."""
        path = Path(path)
        file = CacheFile.load(path)
        if file.recommended not in file.backends:
            raise damage_error(path, f"the recommended backend, {file.recommended!r:.60}, has no results")
        backends, unread = read_backends(file)
        if not backends:
            raise damage_error(path, unread[file.recommended].reason)
        return cls(
            problem=file.problem,
            environment=file.environment,
            recommended=file.recommended if file.recommended in backends else recommend(backends),
            backends=backends,
            unread=unread,
        )

    def save(self, path: Path) -> None:
        write_atomically(path, self.text())

    def text(self) -> str:
        """What `save` writes."""
        unread = {name: each.record for name, each in self.unread.items()}
        backends = dict(sorted({**unread, **self.backends}.items()))
        return CacheFile(
            problem=self.problem, environment=self.environment, recommended=self.recommended, backends=backends
        ).text()


def read_backends(file: CacheFile) -> tuple[dict[str, BackendResult], dict[str, Unread]]:
    """The results that this release can use, and the others."""
    backends, unread = {}, {}
    for name, record in file.backends.items():
        try:
            space = make_space(name, file.problem, file.environment.device)
            result = from_record(BackendResult, record, f"backends.{name}")
            _check_result(space, result, file.environment)
        except (ValueError, RecursionError) as error:
            unread[name] = Unread(record, str(error).rstrip("."))
        else:
            backends[name] = result
    return backends, unread


def recommend(backends: Mapping[str, BackendResult]) -> str:
    """The backend with the lowest geometric-mean latency over the sizes that all cover, among those we serve.

    One backend serves every bucket, because each lays the weights out differently.
    """
    names = [name for name in backends if find_backend(name).serves] or list(backends)
    sizes = min((backends[name].buckets for name in names), key=lambda buckets: buckets[-1])

    def mean_latency_us(name: str) -> float:
        result = backends[name]
        winners = [result.winners[bucket_index(result.buckets, tokens)] for tokens in sizes]
        return statistics.geometric_mean(winner.latency_us for winner in winners)

    return min(names, key=mean_latency_us)


def has_other_kernels(backend: str, tuned: Mapping[str, str], installed: Mapping[str, str]) -> bool:
    """Whether the backend runs kernels of ours whose source differs between the two sets of versions."""
    families = [name for name in find_backend(backend).depends_on if name in OUR_KERNELS]
    return any(tuned.get(name) != installed.get(name) for name in families)


def _check_result(space: Space, result: BackendResult, environment: Environment) -> None:
    if reason := space.unsupported():
        raise InputError(f"it has results for {space.name}, which {reason}")
    buckets = result.buckets
    if not buckets or any(low >= high for low, high in pairwise((0, *buckets, MAX_TOKENS + 1))):
        raise InputError(f"{space.name}'s buckets must rise from 1 to at most {MAX_TOKENS:,}")
    if not 1 <= result.piece_tokens <= MAX_TOKENS:
        raise InputError(f"{space.name}'s piece_tokens is {result.piece_tokens}")
    for winner in result.winners:
        if min(winner.latency_us, winner.default_latency_us) <= 0:
            raise InputError(f"{space.name}'s latencies at {winner.tokens} tokens must be above zero")
    objections = [reason for winner in result.winners if (reason := _objection(space, winner))]
    if not objections:
        return
    # Another release of our kernels may have taken tactics that this one does not. That costs only their buckets.
    has_some_left = len(objections) < len(buckets)
    if not (has_some_left and has_other_kernels(space.name, environment.versions, installed_versions())):
        raise InputError(objections[0])


def _objection(space: Space, winner: Winner) -> str | None:
    reason = space.rejects(Tactic(space.name, winner.params), winner.tokens)
    return reason and f"unknown {space.name} tactic at {winner.tokens} tokens: {reason}"
