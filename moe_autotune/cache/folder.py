"""A folder of caches: file names, finding the right one, and adding results beside other writers."""

import contextlib
import os
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from moe_autotune.backends import space_class
from moe_autotune.buckets import bucket_index
from moe_autotune.cache.tactic_cache import BackendResult, TacticCache
from moe_autotune.environment import Environment
from moe_autotune.errors import CacheError, StaleCacheError
from moe_autotune.files import exists, write_error
from moe_autotune.problem import Problem
from moe_autotune.records import digest

CACHE_SUFFIX = ".cache.json"


def file_stem(problem: Problem, environment: Environment) -> str:
    """The name, less its suffix, of the cache and the journal for a problem in an environment."""
    device = environment.device
    return (
        f"E{problem.num_local_experts}-k{problem.top_k}-H{problem.hidden_size}-I{problem.intermediate_size}"
        f"-{problem.precision}-{f'sm{device.arch}' if device.is_gpu else 'cpu'}"
        f"-{digest(problem, device.name, device.arch, device.sm_count, environment.versions)}"
    )


def cache_paths(source: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the caches in a folder. Raises `CacheError` if there are none."""
    path = Path(source)
    if not exists(path):
        raise CacheError(f"{path} does not exist. Give a cache, or the folder that `moe-autotune tune -o` wrote.")
    paths = sorted(path.glob(f"*{CACHE_SUFFIX}")) if path.is_dir() else [path]
    if not paths:
        raise CacheError(
            f"{path} holds no *{CACHE_SUFFIX} file. Give the folder that `moe-autotune tune -o` wrote, "
            "which is not the one that `export` wrote."
        )
    return paths


def find_cache(
    source: str | os.PathLike[str], problem: Problem, environment: Environment, backend: str | None = None
) -> TacticCache:
    """The cache in a file or folder that is valid for the problem here; else a `CacheError` about the closest."""
    misses: list[tuple[int, Path, list[str]]] = []
    damage: CacheError | None = None
    stem = file_stem(problem, environment)
    for path in sorted(cache_paths(source), key=lambda path: not path.name.startswith(stem)):
        try:
            cache = TacticCache.load(path)
        except CacheError as error:
            if path.name.startswith(stem):
                raise
            damage = error  # another problem's damaged file must not stop this one from serving
            continue
        differences = cache.differences(problem, environment, backend)
        if backend and backend not in cache.backends:
            differences.append(f"backend: tuned for {', '.join(cache.backends)}, but {backend} is wanted")
        if not differences:
            return cache
        misses.append((len(differences), path, differences))
    if damage and not misses:
        raise damage
    _, closest, differences = min(misses)
    raise stale_error(str(closest), differences)


def stale_error(what: str, differences: list[str]) -> StaleCacheError:
    lines = "".join(f"\n  {difference}" for difference in differences)
    return StaleCacheError(f"{what} does not match:{lines}\nRun `moe-autotune tune` for this problem, on this machine.")


def store_results(
    folder: Path, problem: Problem, environment: Environment, results: Mapping[str, BackendResult]
) -> tuple[Path, TacticCache]:
    """Write these backends' results, keeping those of other backends that are already in the cache."""
    path = folder / (file_stem(problem, environment) + CACHE_SUFFIX)
    with locked(path):
        backends: dict[str, BackendResult] = {}
        with contextlib.suppress(CacheError):  # absent or damaged: the journal can rebuild whatever it held
            backends.update(TacticCache.load(path).backends)
        backends = dict(sorted({**backends, **results}.items()))
        cache = TacticCache(
            problem=problem, environment=environment, recommended=recommend(backends), backends=backends
        )
        cache.save(path)
    return path, cache


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock that all writers of `path` share. The system frees it if the holder dies."""
    from filelock import FileLock  # here, so that serving does not pay for importing it

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise write_error(path, error) from None
    try:
        yield
    finally:
        lock.release()


def recommend(backends: Mapping[str, BackendResult]) -> str:
    """The backend with the lowest geometric-mean latency over the sizes that all cover, among those we serve.

    One backend serves every bucket, because each lays the weights out differently.
    """
    names = [name for name in backends if space_class(name).serves] or list(backends)
    sizes = min((backends[name].buckets for name in names), key=lambda buckets: buckets[-1])

    def mean_latency_us(name: str) -> float:
        result = backends[name]
        return statistics.geometric_mean(result.winners[bucket_index(result.buckets, n)].latency_us for n in sizes)

    return min(names, key=mean_latency_us)
