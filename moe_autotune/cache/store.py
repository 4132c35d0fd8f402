"""Adding results to a folder of caches, beside other writers, without losing any that it holds."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

from moe_autotune.backends import find_backend
from moe_autotune.cache.cache_file import CacheFile
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem, locked, shape_stem
from moe_autotune.cache.merging import merge
from moe_autotune.cache.result import BackendResult
from moe_autotune.cache.selection import device_fields
from moe_autotune.cache.tactic_cache import TacticCache, Unread, read_backends, recommend
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import CacheError
from moe_autotune.core.files import exists, keep_copy
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic


def store_results(
    folder: Path,
    problem: Problem,
    environment: Environment,
    results: Mapping[str, BackendResult],
    *,
    allows: Callable[[Tactic], bool] = lambda tactic: True,
    note: Callable[[str], object] = lambda message: None,
) -> tuple[Path, TacticCache]:
    """Write these backends' results into the cache that the folder has for this problem here, or into a new one.

    Earlier winners stay where they are better founded, and above the new top bucket, as far as `allows` lets them.
    """
    stem = file_stem(problem, environment.device)
    with locked(folder / (stem + CACHE_SUFFIX)):
        path = _shared_path(folder, problem, environment) or _new_path(folder, stem)
        backends, unread = _earlier_results(path, results, note)
        for name, result in results.items():
            earlier = backends.get(name)
            backends[name] = _merged(path, name, result, earlier, allows, note) if earlier else result
        backends = dict(sorted(backends.items()))
        cache = TacticCache(
            problem=problem, environment=environment, recommended=recommend(backends), backends=backends, unread=unread
        )
        cache.save(path)
    return path, cache


def caches_for(folder: Path, problem: Problem, environment: Environment) -> dict[Path, CacheFile]:
    """The readable files that `tune` has written for this problem and device, with any libraries."""
    found = {}
    for path in sorted(folder.glob(f"{shape_stem(problem, environment.device)}-*{CACHE_SUFFIX}")):
        try:
            file = CacheFile.load(path)
        except CacheError:
            continue
        if file.problem == problem and device_fields(file.environment.device) == device_fields(environment.device):
            found[path] = file
    return found


def _shared_path(folder: Path, problem: Problem, here: Environment) -> Path | None:
    """A file has one set of versions, so it takes new results only if all that it holds was measured as they were."""
    for path, file in caches_for(folder, problem, here).items():
        tuned = file.environment.versions
        backends, unread = read_backends(file)
        libraries = {library for name in backends for library in find_backend(name).depends_on}
        if unread:  # which may depend on anything
            libraries = {*tuned, *here.versions}
        if all(tuned.get(library) == here.versions.get(library) for library in libraries):
            return path
    return None


def _new_path(folder: Path, stem: str) -> Path:
    """The first name that no other environment's cache has. One that cannot be read gives way."""
    for number in itertools.count(1):
        path = folder / (stem + (f"-{number}" if number > 1 else "") + CACHE_SUFFIX)
        try:
            CacheFile.load(path)
        except CacheError:
            return path
    raise AssertionError


def _earlier_results(
    path: Path, results: Mapping[str, BackendResult], note: Callable[[str], object]
) -> tuple[dict[str, BackendResult], dict[str, Unread]]:
    """What the file holds. If anything that we cannot read is about to be replaced, a copy is kept first."""
    if not exists(path):
        return {}, {}
    try:
        backends, unread = read_backends(CacheFile.load(path))
    except CacheError:
        backends, unread = {}, {}
        is_lost = True
    else:
        is_lost = any(name in unread for name in results)
    if is_lost:
        note(f"This release cannot read all of {path}, so it is kept as {keep_copy(path).name}.")
    return backends, {name: each for name, each in unread.items() if name not in results}


def _merged(
    path: Path,
    backend: str,
    new: BackendResult,
    earlier: BackendResult,
    allows: Callable[[Tactic], bool],
    note: Callable[[str], object],
) -> BackendResult:
    merged = merge(backend, new, earlier, allows)
    if merged.kept_buckets:
        note(
            f"{backend}: the earlier winners stay in {len(merged.kept_buckets)} of {len(new.buckets)} buckets, "
            "since their search went further than this one."
        )
    if merged.has_loss:
        note(f"{backend}: the earlier search went further, but does not hold here. It is in {keep_copy(path).name}.")
    return merged.result
