"""Exporting caches to an engine: choosing the results, refusing collisions, and recording where the files came from."""

import contextlib
import dataclasses
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND as CUTLASS
from moe_autotune.backends.flashinfer_cutlass.call_forms import engine_refusal
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import cache_paths, locked
from moe_autotune.environment import Environment, installed_versions
from moe_autotune.errors import InputError
from moe_autotune.export.flashinfer_export import export_flashinfer
from moe_autotune.export.provenance import PROVENANCE_NAME, Export, Provenance, content_digest
from moe_autotune.export.triton_tables import TRITON_BACKENDS, export_tables, table_collisions, table_texts
from moe_autotune.problem import Problem


@dataclasses.dataclass(frozen=True)
class Exported:
    """One `Export` for each backend, the fastest first. A server runs only one of them."""

    engine: str
    folder: Path
    exports: tuple[Export, ...]
    notes: tuple[str, ...]


def export_caches(
    sources: Sequence[Path],
    engine: str,
    folder: Path,
    *,
    backend: str | None = None,
    merge_into: Path | None = None,
    overwrite: bool = False,
) -> Exported:
    """Add the engine's results in some caches, or folders of caches, to an export. A refusal writes nothing."""
    folder = Path(os.path.realpath(folder))  # unlike Path.resolve, it never raises
    caches, notes = _choose(sources, engine, backend)
    if merge_into and not _of_backend(caches, CUTLASS):
        raise InputError(f"--merge-into is for {CUTLASS} results, and none are being exported. Leave it out.")
    _refuse_collisions(caches)
    with locked(folder / PROVENANCE_NAME):
        earlier = _earlier_export(folder, engine)
        replaced = set(map(_subject, caches))
        kept = [cache for cache in (earlier.caches if earlier else ()) if _subject(cache) not in replaced]
        together = tuple(sorted([*kept, *caches], key=lambda cache: str(_subject(cache))))
        _refuse_collisions(together)
        exports, digests = _write(together, engine, folder, earlier, merge_into, overwrite)
        Provenance(engine=engine, caches=together, files=digests).save(folder)
    notes += [f"Kept from an earlier export: {cache.recommended} for {cache.problem}." for cache in kept]
    exports, comparison = _fastest_first(exports, caches)
    return Exported(engine, folder, tuple(exports), (*comparison, *notes))


def exportable_backends(engine: str) -> tuple[str, ...]:
    return (TRITON_BACKENDS[engine], CUTLASS) if engine in TRITON_BACKENDS else (CUTLASS,)


def by_backend(cache: TacticCache) -> list[TacticCache]:
    """The cache cut down to each of its backends, which is then the recommended one."""
    return [dataclasses.replace(cache, recommended=name, backends={name: r}) for name, r in cache.backends.items()]


def _choose(sources: Sequence[Path], engine: str, backend: str | None) -> tuple[list[TacticCache], list[str]]:
    """One cache for each backend, problem and GPU, and what to say of the choice."""
    wanted = exportable_backends(engine)
    if backend and backend not in wanted:
        raise InputError(f"{engine} cannot load {backend} results. Choose from: {', '.join(wanted)}.")
    found = [(path, cache) for path in _newest_first(sources) for cache in by_backend(TacticCache.load(path))]
    groups: dict[object, list[tuple[Path, TacticCache]]] = defaultdict(list)
    for path, cache in found:
        if cache.recommended in ([backend] if backend else wanted):
            groups[_subject(cache)].append((path, cache))
    if not groups:
        held = ", ".join(sorted({cache.recommended for _, cache in found}))
        raise InputError(
            f"There is nothing for {engine} among the results for {held}: a winner for one kernel is not a winner "
            f"for another. Run `moe-autotune tune` with --backend {backend or ' or '.join(wanted)}."
        )
    caches, notes, versions = [], [], installed_versions()
    for group in groups.values():
        path, cache = _one_of(group, versions)
        if cache.recommended == CUTLASS and (reason := engine_refusal(cache.problem, engine)):
            notes.append(f"{reason}, so its {CUTLASS} results are left out.")
            continue
        caches.append(cache)
        if differences := _version_differences(cache, versions):
            notes.append(f"{path} would be stale in this installation ({'; '.join(differences)}).")
    if not caches:
        raise InputError(" ".join(notes))
    return caches, notes


def _newest_first(sources: Sequence[Path]) -> list[Path]:
    paths = dict.fromkeys(path for source in sources for path in cache_paths(source))
    # A broken link has no time, and fails when it is loaded.
    return sorted(paths, key=lambda path: -path.stat().st_mtime_ns if path.exists() else 0)


def _one_of(group: list[tuple[Path, TacticCache]], versions: dict[str, str]) -> tuple[Path, TacticCache]:
    """Of several tunings of one subject, the newest that is valid with these versions."""
    first = group[0]
    if valid := [(path, cache) for path, cache in group if not _version_differences(cache, versions)]:
        return valid[0]
    if others := [path for path, cache in group if cache != first[1]]:
        raise InputError(
            f"{first[0]} and {others[0]} hold the same problem, and neither was tuned with the libraries that are "
            "installed here. Name the one file to export."
        )
    return first


def _version_differences(cache: TacticCache, versions: dict[str, str]) -> list[str]:
    return cache.environment_differences(Environment(cache.environment.device, versions))


def _subject(cache: TacticCache) -> tuple[str, Problem, str]:
    """What a later tuning has in common with the one that it replaces."""
    return cache.recommended, cache.problem, cache.environment.device.name


def _of_backend(caches: Iterable[TacticCache], backend: str | None) -> list[TacticCache]:
    return [cache for cache in caches if cache.recommended == backend]


def _refuse_collisions(caches: Sequence[TacticCache]) -> None:
    for reason in table_collisions(caches):
        raise InputError(f"{reason}.")


def _earlier_export(folder: Path, engine: str) -> Provenance | None:
    if not (folder / PROVENANCE_NAME).exists():
        return None
    if (earlier := Provenance.load(folder)).engine != engine:
        raise InputError(f"{folder} holds an export for {earlier.engine}. Choose another folder for {engine}'s.")
    return earlier


def _write(
    caches: Sequence[TacticCache],
    engine: str,
    folder: Path,
    earlier: Provenance | None,
    merge_into: Path | None,
    overwrite: bool,
) -> tuple[list[Export], dict[str, str]]:
    """The exports, and the digest of each table."""
    tabled, cutlass = _of_backend(caches, TRITON_BACKENDS.get(engine)), _of_backend(caches, CUTLASS)
    texts = {name: text for cache in tabled for name, text in table_texts(cache, engine).items()}
    ours = [name for name, digest in (earlier.files if earlier else {}).items() if _has_digest(folder / name, digest)]
    for name in texts:
        if os.path.lexists(folder / name) and name not in ours and not overwrite:
            raise InputError(
                f"{folder / name} exists, and is not as an earlier export left it. "
                "Pass --overwrite to replace it, or choose another folder."
            )
    # FlashInfer's first, since it may still refuse.
    exports = [export_flashinfer(cutlass, engine, folder, merge_into=merge_into)] if cutlass else []
    if tabled:
        exports.append(export_tables(tabled, engine, folder))
    for name in set(ours) - texts.keys():  # SGLang would go on reading the folder of an earlier Triton
        with contextlib.suppress(OSError):
            (folder / name).unlink()
    return exports, {name: content_digest(folder / name) for name in texts}


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return content_digest(path) == digest
    except InputError:
        return False


def _fastest_first(exports: list[Export], caches: list[TacticCache]) -> tuple[list[Export], list[str]]:
    """The exports in order, and the comparison, where both backends were timed on the same problems and sizes."""
    latencies_us: dict[str, dict[object, float]] = defaultdict(dict)
    for cache in caches:
        backend, *case = _subject(cache)
        latencies_us[backend] |= {(*case, w.tokens): w.latency_us for w in cache.backends[backend].winners}
    if len(latencies_us) < 2 or not (shared := set.intersection(*map(set, latencies_us.values()))):
        return exports, []
    means_us = {name: statistics.geometric_mean(each[case] for case in shared) for name, each in latencies_us.items()}
    fast, slow = sorted(exports, key=lambda export: means_us[export.backend])
    return [fast, slow], [
        f"Serve with one of the two. {slow.backend} took {means_us[slow.backend] / means_us[fast.backend]:.2f} times "
        f"as long as {fast.backend} (geometric mean over the buckets)."
    ]
