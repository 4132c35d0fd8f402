"""The one rule for which results serve. `TunedMoE`, the plugins, `export`, `verify` and `show` all ask it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.backends import find_backend
from moe_autotune.cache.folder import cache_paths, file_stem
from moe_autotune.cache.migrations import cache_1_stem
from moe_autotune.cache.result import BackendResult
from moe_autotune.cache.tactic_cache import TacticCache, has_other_kernels
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import CacheError, StaleCacheError
from moe_autotune.core.problem import Problem
from moe_autotune.core.versions import OUR_KERNELS


@dataclass(frozen=True)
class Results:
    """One backend's part of one cache."""

    cache: TacticCache
    backend: str
    path: Path | None = None
    modified_ns: int = 0

    @property
    def problem(self) -> Problem:
        return self.cache.problem

    @property
    def result(self) -> BackendResult:
        return self.cache.backends[self.backend]

    @property
    def top_tokens(self) -> int:
        return self.result.buckets[-1]

    def staleness(self, here: Environment) -> list[str]:
        """How the device and the backend's libraries differ from those that it was tuned with. Empty if it serves."""
        return staleness(self.backend, self.cache.environment, here)

    def warning(self, here: Environment) -> str | None:
        """What to say, once, of results that serve though our kernels have changed since."""
        if not has_other_kernels(self.backend, self.cache.environment.versions, here.versions):
            return None
        return (
            f"The {self.backend} tactics were tuned with another release of moe-autotune's kernels. They still "
            "serve, but may no longer be the fastest. Run `moe-autotune tune` again."
        )


def choose(candidates: Iterable[Results], here: Environment) -> Results | None:
    """The best founded of those that are not stale. docs/reference.md gives the order."""
    valid = [results for results in candidates if not results.staleness(here)]

    def rank(results: Results) -> tuple[bool, bool, int, int, int]:
        searched_buckets = len(results.result.buckets) - len(results.result.cut_short)
        has_these_kernels = results.warning(here) is None
        return searched_buckets > 0, has_these_kernels, searched_buckets, results.top_tokens, results.modified_ns

    return max(valid, key=rank, default=None)


class CacheSet:
    """Some caches, each read once."""

    def __init__(self, results: Iterable[Results], damage: Mapping[Path, CacheError] | None = None) -> None:
        self.results = list(results)
        self.damage = dict(damage or {})  # one damaged file must not stop the others from serving
        self._by_problem: dict[Problem, list[Results]] = defaultdict(list)
        for each in self.results:
            self._by_problem[each.problem].append(each)

    @classmethod
    def of(cls, *caches: TacticCache) -> "CacheSet":
        return cls(Results(cache, backend) for cache in caches for backend in cache.backends)

    @classmethod
    def load(cls, *sources: str | os.PathLike[str]) -> "CacheSet":
        """From files and folders. Raises `CacheError` for a source that holds no cache file."""
        results, damage = [], {}
        for path in dict.fromkeys(path for source in sources for path in cache_paths(source)):
            try:
                modified_ns = _modified_ns(path)
                cache = TacticCache.load(path)
            except CacheError as error:
                damage[path] = error
            else:
                results += [Results(cache, backend, path, modified_ns) for backend in cache.backends]
        return cls(results, damage)

    def problems(self, backend: str) -> list[Problem]:
        return list(dict.fromkeys(each.problem for each in self.results if each.backend == backend))

    def candidates(self, problem: Problem, backend: str | None) -> list[Results]:
        """With no backend named, each cache offers the one that it recommends."""
        return _offered(self._by_problem.get(problem, []), backend)

    def find(self, problem: Problem, here: Environment, backend: str | None = None) -> Results:
        """The results that serve the problem here. Otherwise a `CacheError` about the closest."""
        candidates = self.candidates(problem, backend)
        runnable = [each for each in candidates if find_backend(each.backend).serves]
        if chosen := choose(runnable, here) or choose(candidates, here):
            return chosen
        own_stems = file_stem(problem, here.device), cache_1_stem(problem, here)
        for path, error in self.damage.items():
            if path.name.startswith(own_stems) or not self.results:
                raise error
        raise self._closest_miss(problem, here, backend)

    def _closest_miss(self, problem: Problem, here: Environment, backend: str | None) -> CacheError:
        misses = []
        for each in _offered(self.results, backend) + _offered(self.results, None):
            differences = problem_differences(each.problem, problem) + each.staleness(here)
            if backend and backend in each.cache.unread:
                differences.append(f"backend: {each.cache.unread[backend].reason}")
            elif backend and backend != each.backend:
                if backend in each.cache.backends:
                    continue
                differences.append(f"backend: tuned for {', '.join(each.cache.backends)}, but {backend} is wanted")
            misses.append((len(differences), str(each.path or "The cache"), differences))
        _, closest, differences = min(misses)
        lines = "".join(f"\n  {difference}" for difference in differences)
        return StaleCacheError(
            f"{closest} does not match:{lines}\nRun `moe-autotune tune` for this problem, on this machine."
        )


def staleness(backend: str, tuned: Environment, here: Environment) -> list[str]:
    """Each field that makes a backend's results invalid here. The source of our own kernels is not among them."""
    libraries = [name for name in find_backend(backend).depends_on if name not in OUR_KERNELS]
    return _differences(_validity_fields(tuned, libraries), _validity_fields(here, libraries))


def problem_differences(tuned: Problem, wanted: Problem) -> list[str]:
    return _differences(vars(tuned), vars(wanted))


def device_fields(device: Device) -> dict[str, object]:
    """What tells devices apart. Their memory does not, since drivers report it differently."""
    return {"device": device.name, "arch": device.arch, "sm_count": device.sm_count}


def _offered(results: Sequence[Results], backend: str | None) -> list[Results]:
    return [each for each in results if each.backend == (backend or each.cache.recommended)]


def _validity_fields(environment: Environment, libraries: Sequence[str]) -> dict[str, object]:
    versions = {library: environment.versions.get(library, "none") for library in libraries}
    return {**device_fields(environment.device), **versions}


def _differences(tuned: Mapping[str, object], here: Mapping[str, object]) -> list[str]:
    names = [name for name in tuned if tuned[name] != here[name]]
    return [f"{name}: tuned for {tuned[name]}, but here it is {here[name]}" for name in names]


def _modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # loading it says why
        return 0
