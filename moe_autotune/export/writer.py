"""Exporting caches to an engine: choosing the results, refusing collisions, and recording where the files came from."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import locked
from moe_autotune.cache.selection import CacheSet, Results, choose
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.versions import installed_versions
from moe_autotune.export.exporter import EXPORTERS, Exporter, exporters_for
from moe_autotune.export.provenance import PROVENANCE_NAME, Export, Provenance
from moe_autotune.export.table_folder import TableFolder
from moe_autotune.export.withdrawal import withdrawals_of


@dataclass(frozen=True)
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
    exporters = exporters_for(engine)
    if backend and backend not in exporters:
        raise InputError(f"{engine} cannot load {backend} results. Choose from: {', '.join(_listed(exporters))}.")
    caches, notes = _choose(sources, engine, backend)
    if merge_into and not any(exporters[cache.recommended].merges for cache in caches):
        merging = " and ".join(name for name, exporter in exporters.items() if exporter.merges)
        raise InputError(f"--merge-into is for {merging} results, and none are being exported. Leave it out.")
    _tables(_by_exporter(caches, exporters), folder, None)  # it may refuse, and no folder has been made yet
    with locked(folder / PROVENANCE_NAME):
        earlier = Provenance.find(folder)
        if earlier and earlier.engine != engine:
            raise InputError(f"{folder} holds an export for {earlier.engine}. Choose another folder for {engine}'s.")
        replaced = set(map(_subject, caches))
        kept = [cache for cache in (earlier.caches if earlier else ()) if _subject(cache) not in replaced]
        together = tuple(sorted([*kept, *caches], key=lambda cache: str(_subject(cache))))
        shares = _by_exporter(together, exporters)
        tables = _tables(shares, folder, earlier)
        if not overwrite:
            tables.refuse_strangers()
        exports = [exporter.write(own, folder, merge_into) for exporter, own in shares.items()]
        tables.write(Provenance(engine=engine, caches=together, files=tables.digests))
    notes += [f"Kept from an earlier export: {cache.recommended} for {cache.problem}." for cache in kept]
    exports, comparison = _fastest_first(exports, caches)
    return Exported(engine, folder, tuple(exports), (*comparison, *notes))


def _choose(sources: Sequence[Path], engine: str, named: str | None) -> tuple[list[TacticCache], list[str]]:
    """One cache for each backend, problem and GPU, and what to say of the choice."""
    exporters = {name: each for name, each in exporters_for(engine).items() if named in (None, name)}
    found = CacheSet.load(*sources)
    for error in found.damage.values():
        raise error
    groups: dict[object, list[Results]] = defaultdict(list)
    for results in found.results:
        if results.backend in exporters:
            groups[results.backend, results.problem, results.cache.environment.device.name].append(results)
    if not groups:
        held = ", ".join(sorted({results.backend for results in found.results}))
        raise InputError(
            f"There is nothing for {engine} among the results for {held}: a winner for one kernel is not a winner "
            f"for another. Run `moe-autotune tune` with --backend {' or '.join(_listed(exporters))}."
        )
    caches, notes = [], []
    versions = installed_versions()
    for group in groups.values():
        here = Environment(group[0].cache.environment.device, versions)
        results = choose(group, here) or _only_one(group)
        exporter = exporters[results.backend]
        refusal = exporter.refusal(results.problem) or exporter.hazard(results.cache)
        if reason := refusal or (not named and exporter.only_if_named):
            notes.append(f"{reason}, so its {results.backend} results are left out.")
            continue
        caches.append(results.cache.only(results.backend))
        if results.path:
            notes += withdrawals_of(results.path, engine, [results])
        if differences := results.staleness(here):
            notes.append(f"{results.path} would be stale in this installation ({'; '.join(differences)}).")
    if not caches:
        raise InputError(" ".join(notes))
    return caches, notes


def _listed(exporters: Mapping[str, Exporter]) -> list[str]:
    return [name for name in EXPORTERS if name in exporters] or list(exporters)


def _only_one(stale: Sequence[Results]) -> Results:
    """An export may be made outside the serving image, but nothing then says which of two tunings it needs."""
    first = stale[0]
    for other in stale[1:]:
        if other.cache.only(other.backend) != first.cache.only(first.backend):
            raise InputError(
                f"{first.path} and {other.path} hold the same problem, and neither was tuned with the libraries that "
                "are installed here. Name the one file to export."
            )
    return first


def _subject(cache: TacticCache) -> tuple[str, Problem, str]:
    """What a later tuning has in common with the one that it replaces."""
    return cache.recommended, cache.problem, cache.environment.device.name


def _by_exporter(caches: Iterable[TacticCache], exporters: Mapping[str, Exporter]) -> dict[Exporter, list[TacticCache]]:
    shares = defaultdict(list)
    for cache in caches:
        if cache.recommended not in exporters:
            raise InputError(f"The folder holds {cache.recommended} results, which no installed exporter writes.")
        shares[exporters[cache.recommended]].append(cache)
    return shares


def _tables(shares: Mapping[Exporter, list[TacticCache]], folder: Path, earlier: Provenance | None) -> TableFolder:
    texts: dict[str, str] = {}
    for exporter, caches in shares.items():
        for collision in exporter.collisions(caches):
            raise InputError(f"{collision.reason}.")
        texts |= exporter.tables(caches)
    return TableFolder(folder, texts, earlier)


def _fastest_first(exports: list[Export], caches: list[TacticCache]) -> tuple[list[Export], list[str]]:
    """The exports in order, and the comparison, where the backends were timed on the same problems and sizes."""
    latencies_us: dict[str, dict[object, float]] = defaultdict(dict)
    for cache in caches:
        backend, *case = _subject(cache)
        for winner in cache.backends[backend].winners:
            latencies_us[backend][*case, winner.tokens] = winner.latency_us
    shared = set.intersection(*map(set, latencies_us.values()))
    if len(latencies_us) < 2 or not shared:
        return exports, []
    means_us = {name: statistics.geometric_mean(each[case] for case in shared) for name, each in latencies_us.items()}
    fast, *slower = sorted(means_us, key=means_us.__getitem__)
    ratios = ", and ".join(f"{name} took {means_us[name] / means_us[fast]:.2f} times as long" for name in slower)
    comparison = f"Serve with only one of them. {ratios} as {fast} (geometric mean over the buckets)."
    return sorted(exports, key=lambda export: means_us.get(export.backend, float("inf"))), [comparison]
