"""The tactic cache and its versioned JSON file. docs/formats.md describes the format."""

import json
import os
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from moe_autotune.backends import make_space, space_class
from moe_autotune.backends.space import Space
from moe_autotune.buckets import MAX_TOKENS
from moe_autotune.environment import Environment
from moe_autotune.errors import CacheError, InputError
from moe_autotune.files import read_text, write_atomically
from moe_autotune.problem import Problem
from moe_autotune.records import from_record, plain_number, to_record
from moe_autotune.tactic import Params, Tactic
from moe_autotune.units import MIB

FORMAT = "moe-autotune cache"
FORMAT_VERSION = 1
MAX_CACHE_BYTES = 16 * MIB


@dataclass(frozen=True, kw_only=True)
class Winner:
    """The tactic for batches above the bucket before, up to `tokens`."""

    tokens: int
    params: Params
    latency_us: float
    spread_us: float = 0.0  # the standard deviation of the samples, estimated robustly
    default_params: Params
    default_latency_us: float
    roofline_us: float | None = None  # at the device's measured bandwidth and GEMM rate
    workspace_bytes: int = 0  # estimated
    peak_bytes: int | None = None  # measured

    @property
    def gain(self) -> float:
        return self.default_latency_us / self.latency_us


@dataclass(frozen=True)
class Rejection:
    """A tactic that was tried and may not win."""

    tokens: int
    params: Params
    reason: str


@dataclass(frozen=True, kw_only=True)
class BackendResult:
    """What one backend's tuning found."""

    winners: tuple[Winner, ...]
    piece_tokens: int  # larger batches run in pieces
    limited_by: str = "tune_max_num_tokens"  # why the buckets end where they do
    settings: Mapping[str, str] = field(default_factory=dict)  # how it was tuned: routing, effort, seed
    rejections: tuple[Rejection, ...] = ()

    @property
    def buckets(self) -> tuple[int, ...]:
        return tuple(winner.tokens for winner in self.winners)


@dataclass(frozen=True, kw_only=True)
class TacticCache:
    """Each backend's winners for one problem in one environment."""

    problem: Problem
    environment: Environment
    recommended: str  # the backend that `lookup` answers for
    backends: Mapping[str, BackendResult]

    def __post_init__(self) -> None:
        if self.recommended not in self.backends:
            raise InputError(f"the recommended backend, {self.recommended!r:.60}, has no results")
        for backend, result in self.backends.items():
            _check_result(self.space(backend), result)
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
        """A backend's winners, in bucket order."""
        if backend not in self.backends:
            raise CacheError(f"The cache has no {backend} results, only {', '.join(self.backends)}. Tune that backend.")
        return tuple(Tactic(backend, winner.params) for winner in self.backends[backend].winners)

    def space(self, backend: str) -> Space:
        return make_space(backend, self.problem, self.environment.device)

    def differences(self, problem: Problem, environment: Environment, backend: str | None = None) -> list[str]:
        """Each field that makes a backend's results invalid for that problem and environment; empty if valid."""
        return self.problem_differences(problem) + self.environment_differences(environment, backend)

    def problem_differences(self, problem: Problem) -> list[str]:
        names = [name for name in vars(problem) if getattr(problem, name) != getattr(self.problem, name)]
        return [_difference(name, getattr(self.problem, name), getattr(problem, name)) for name in names]

    def environment_differences(self, environment: Environment, backend: str | None = None) -> list[str]:
        libraries = space_class(backend or self.recommended).depends_on
        tuned, here = (_validity_fields(side, libraries) for side in (self.environment, environment))
        return [_difference(name, tuned[name], here[name]) for name in tuned if tuned[name] != here[name]]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TacticCache":
        """Read a cache file. Raises `CacheError`, naming the file, if it is missing or damaged."""
        path = Path(path)
        if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
            raise CacheError(f"{path} is a folder. Give a *.cache.json file in it, or use TunedMoE.from_folder.")
        try:
            text = read_text(path, MAX_CACHE_BYTES)
        except InputError as error:
            raise CacheError(str(error)) from None
        try:
            record = json.loads(text)
            if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
                raise CacheError(f"{path} is not a moe-autotune cache. Give a file that `moe-autotune tune` wrote.")
            if (version := plain_number(record.pop("version", None))) != FORMAT_VERSION:
                raise CacheError(
                    f"{path} has format version {version!r:.20}, and this release reads {FORMAT_VERSION}. "
                    "Upgrade moe-autotune, or tune again."
                )
            return from_record(cls, record)
        except CacheError:
            raise
        except (ValueError, RecursionError) as error:
            reason = str(error).rstrip(".")
            raise CacheError(f"{path} is damaged: {reason}. Run `moe-autotune tune` again to rebuild it.") from None

    def save(self, path: Path) -> None:
        record = {"format": FORMAT, "version": FORMAT_VERSION, **to_record(self)}
        write_atomically(path, json.dumps(record, indent=1, allow_nan=False) + "\n")


def _check_result(space: Space, result: BackendResult) -> None:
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
        if reason := space.rejects(Tactic(space.name, winner.params), winner.tokens):
            raise InputError(f"unknown {space.name} tactic at {winner.tokens} tokens: {reason}")


def _validity_fields(environment: Environment, libraries: tuple[str, ...]) -> dict[str, object]:
    device = environment.device
    versions = {library: environment.versions.get(library, "none") for library in libraries}
    return {"device": device.name, "arch": device.arch, "sm_count": device.sm_count, **versions}


def _difference(name: str, tuned: object, here: object) -> str:
    return f"{name}: tuned for {tuned}, but here it is {here}"
