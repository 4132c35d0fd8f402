"""A folder of caches: the names of its files, and the lock that their writers share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from moe_autotune.core.device import Device
from moe_autotune.core.errors import CacheError
from moe_autotune.core.files import exists, write_error
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import digest

CACHE_SUFFIX = ".cache.json"


def file_stem(problem: Problem, device: Device) -> str:
    """The name, less its suffix, of the cache and the journal for a problem on a device."""
    return f"{shape_stem(problem, device)}-{digest(problem, device.name, device.arch, device.sm_count)}"


def shape_stem(problem: Problem, device: Device) -> str:
    """The part of a name that people read. No text from a file enters it."""
    sizes = f"E{problem.num_local_experts}-k{problem.top_k}-H{problem.hidden_size}-I{problem.intermediate_size}"
    kind = f"sm{device.arch}" if device.is_gpu else "cpu"
    return f"{sizes}-{problem.precision}-{kind}"


def cache_paths(source: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the caches in a folder. Raises `CacheError` if there are none."""
    path = Path(source)
    if not exists(path):
        raise CacheError(f"{path} does not exist. Give a cache, or the folder that `moe-autotune tune -o` wrote.")
    # Not hidden files: macOS leaves a `._NAME` beside each file that it copies.
    paths = sorted(path.glob(f"[!.]*{CACHE_SUFFIX}")) if path.is_dir() else [path]
    if not paths:
        raise CacheError(
            f"{path} holds no *{CACHE_SUFFIX} file. Give the folder that `moe-autotune tune -o` wrote, "
            "which is not the one that `export` wrote."
        )
    return paths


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
