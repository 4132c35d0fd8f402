"""Exporting CUTLASS tactics to FlashInfer's tuner, alone or inside vLLM or SGLang, and checking such an export."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from moe_autotune.backends.flashinfer_cutlass.call_forms import BACKEND
from moe_autotune.backends.flashinfer_cutlass.space import unsafe_release
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem
from moe_autotune.cache.migrations import cache_1_stem
from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.errors import InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.variables import CACHE_VARIABLE, EXPORT_SUBFOLDER
from moe_autotune.core.versions import installed_versions, release
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.export.exporter import Caches, Collision, Exporter
from moe_autotune.export.flashinfer_advice import Written, switches
from moe_autotune.export.flashinfer_files import (
    FILE_NAME,
    STORE_NAME,
    ManagedStore,
    SingleFile,
    TunerFile,
    find_tuner_files,
    identity,
    mismatch,
)
from moe_autotune.export.flashinfer_keys import (
    Key,
    cutlass_use,
    filler_entries,
    filler_origins,
    finalize_forms,
    flashinfer_version,
    tuner_entries,
)
from moe_autotune.export.provenance import Export, Provenance

_STORE_FROM = (0, 7, 0)


class CutlassExporter(Exporter):
    name = BACKEND
    merges = True

    def __init__(self, engine: str) -> None:
        super().__init__(engine)
        self._has_plugin = engine in ENGINES and ENGINES[engine].has_cutlass_plugin
        self.folder_variable = CACHE_VARIABLE if self._has_plugin else None

    @classmethod
    def engines(cls) -> tuple[str, ...]:
        return *ENGINES, "flashinfer"

    def write(self, caches: Caches, folder: Path, merge_into: Path | None) -> Export:
        """Write the single file and the managed store under `folder`, and for vLLM the caches that its plugin reads.

        `merge_into` is a file or folder that the engine wrote: it gains our entries in place, and keeps its others.
        Raises `InputError`, before writing anything, if the results could not take effect.
        """
        folder = folder.absolute()
        for reason in self._refusals(caches):
            raise InputError(f"{reason}.")
        targets = _merge_targets(merge_into, caches, self.engine) if merge_into else []
        earlier = _earlier_entries(folder, self.engine)
        files = self._write_own(SingleFile.for_export(folder / FILE_NAME, caches[0]), caches, earlier)
        if store := _own_store(folder, caches[0]):
            files += self._write_own(store, caches, earlier)
        if self._has_plugin:
            files += _write_for_plugin(caches, folder)
        notes = self._merge(targets, caches)
        if targets:
            notes.append("Each node has files of its own: merge on all of them, while the server is stopped.")
        if store:
            notes.append(
                "The managed store is named after this installation's CUDA libraries: export in the serving image."
            )
        elif not targets and release(version := flashinfer_version(caches[0])) >= _STORE_FROM:
            notes.append(f"No managed store was written, because that needs FlashInfer {version} installed here.")
        change, advice = switches(self.engine, Written(caches, folder, bool(store), bool(targets)))
        return Export(backend=BACKEND, files=tuple(files), change=change, notes=(*advice, *notes))

    def refusal(self, problem: Problem) -> str | None:
        reason = cutlass_use(self.engine).refusal(problem)
        if reason is None:
            return None
        return f"{ENGINES[self.engine].title} cannot run {problem} with FlashInfer CUTLASS and our tactics: {reason}"

    def hazard(self, cache: TacticCache) -> str | None:
        return unsafe_release(cache.problem, cache.environment.versions)

    def collisions(self, caches: Caches) -> list[Collision]:
        """The problems that need different ids under one key, in one environment."""
        holders: dict[object, tuple[TacticCache, int]] = {}
        collisions = []
        for cache in caches:
            place = tuple(identity(cache).values())
            rivals = []
            for key, tactic_id in tuner_entries(cache, self.engine).items():
                first, held_id = holders.setdefault((place, key), (cache, tactic_id))
                if held_id != tactic_id:
                    rivals.append(first)
            if rivals:
                reason = (
                    f"FlashInfer's keys cannot tell [{rivals[0].problem}] from [{cache.problem}]. "
                    "Export each to a folder of its own"
                )
                collisions.append(Collision(rivals[0], reason))
        return collisions

    def damage(self, caches: Caches, folder: Path) -> list[str]:
        """Why the export in `folder` would not deliver these caches' tactics. Other entries beside ours do no harm."""
        if reasons := self._refusals(caches):
            return reasons
        entries, fillers = _entries(caches, self.engine), _fillers(caches, self.engine)
        try:
            files: list[TunerFile] = [SingleFile.load(folder / FILE_NAME)]
            if (folder / STORE_NAME).is_dir():
                files += [each for each in find_tuner_files(folder / STORE_NAME) if not mismatch(each, caches[0])]
            for cache in caches if self._has_plugin else ():
                if TacticCache.load(path := _plugin_path(folder, cache)).tactics(BACKEND) != cache.tactics(BACKEND):
                    reasons.append(f"{path} no longer has the exported tactics")
        except (InputError, KeyError) as error:
            return [str(error).rstrip(".")]
        for file in files:
            if reason := mismatch(file, caches[0]):
                reasons.append(reason)
                continue
            stored = set(file.stored_keys())
            # An earlier release gave engines fillers too. They pass while they repeat this top bucket.
            expected = {key: id_ for key, id_ in fillers.items() if str(key) in stored} | entries
            changed = [key for key, id_ in expected.items() if not file.holds(key, id_)]
            if lost := sum(not (key in fillers and file.was_tuned(key)) for key in changed):
                reasons.append(f"{file.path} has lost or changed {lost} of the {len(expected)} exported entries")
        return reasons

    def _write_own(self, file: TunerFile, caches: Caches, earlier: Mapping[Key, int]) -> list[Path]:
        """Above our top bucket, what FlashInfer's tuner saved into the export stays, and what we left there goes."""
        known_keys = file.stored_keys()
        fillers = _fillers(caches, self.engine, known_keys)
        tuned = {key for key in fillers if file.was_tuned(key, earlier.get(key))}
        entries = {key: id_ for key, id_ in _entries(caches, self.engine, known_keys).items() if key not in tuned}
        return file.write(entries, unwanted=fillers.keys() - tuned - entries.keys())

    def _merge(self, targets: Sequence[TunerFile], caches: Caches) -> list[str]:
        """A note for each. Nothing is removed: vLLM would not tune a gap in a rank's file."""
        # The same entries for every rank, since vLLM discards files that differ in size.
        known_keys = [key for target in targets for key in target.stored_keys()]
        entries = _entries(caches, self.engine, known_keys)
        origins = [pair for cache in caches for pair in filler_origins(cache, self.engine, known_keys)]
        notes = []
        for target in targets:
            # An id that does not repeat the one at our top bucket was timed above it, if only for an earlier merge.
            kept = {key for key, top in origins if target.stored_id(key) not in (None, target.stored_id(top))}
            kept |= {key for key, _ in origins if target.was_tuned(key)}
            merged = {key: id_ for key, id_ in entries.items() if key not in kept}
            target.merge(merged)
            notes.append(f"Merged {len(merged)} entries into {target.path}, keeping its others.")
        return notes

    def _refusals(self, caches: Caches) -> list[str]:
        reasons = [reason for cache in caches if (reason := self.refusal(cache.problem))]
        reasons += [reason for cache in caches if (reason := self.hazard(cache))]
        places = {f"{cache.environment.device.name} with FlashInfer {flashinfer_version(cache)}" for cache in caches}
        if len(places) > 1:
            reasons.append(f"One FlashInfer export cannot serve {' and '.join(sorted(places))}. Export each on its own")
        if cutlass_use(self.engine).fused_finalize_variable and len(finalize_forms(caches)) > 1:
            title = ENGINES[self.engine].title
            reasons.append(f"{title} fuses finalize in all layers or in none. Export only caches of one kind")
        return reasons + [collision.reason for collision in self.collisions(caches)]


def _write_for_plugin(caches: Caches, folder: Path) -> list[Path]:
    """The plugin reads the whole subfolder, so a cache that an earlier export left could serve in place of ours."""
    paths = [_plugin_path(folder, cache) for cache in caches]
    for cache, path in zip(caches, paths, strict=True):
        cache.save(path)
    replaced = {cache.problem for cache in caches}
    for results in CacheSet.load(folder / EXPORT_SUBFOLDER).results:
        if results.path and results.path not in paths and results.problem in replaced:
            results.path.unlink(missing_ok=True)
    return paths


def _entries(caches: Caches, engine: str, known_keys: Sequence[str] = ()) -> dict[Key, int]:
    return {key: id_ for cache in caches for key, id_ in tuner_entries(cache, engine, known_keys).items()}


def _fillers(caches: Caches, engine: str, known_keys: Sequence[str] = ()) -> dict[Key, int]:
    return {key: id_ for cache in caches for key, id_ in filler_entries(cache, engine, known_keys).items()}


def _earlier_entries(folder: Path, engine: str) -> dict[Key, int]:
    """All that the folder's last export may have written, in this release or an earlier one."""
    earlier = Provenance.find(folder)
    caches = [cache for cache in earlier.caches if cache.recommended == BACKEND] if earlier else []
    return _fillers(caches, engine) | _entries(caches, engine)


def _merge_targets(path: Path, caches: Caches, engine: str) -> list[TunerFile]:
    always_fuses = engine in ENGINES and not cutlass_use(engine).fused_finalize_variable
    if always_fuses and False in finalize_forms(caches):
        title = ENGINES[engine].title
        raise InputError(
            f"{title}'s own call always fuses finalize, so these repeatable tactics need the plugin: do not merge. "
            "Or accept results that vary between runs, and tune with --allow-varying."
        )
    if not (found := find_tuner_files(path.absolute())):
        raise InputError(f"{path} holds no FlashInfer autotune file or store. Start the engine once, so that it tunes.")
    # An engine's folder keeps the files of earlier versions and other GPUs too.
    if not (targets := [file for file in found if not mismatch(file, caches[0])]):
        raise InputError(f"{mismatch(found[0], caches[0])}. Tune in the serving image, on the serving GPU.")
    return targets


def _own_store(folder: Path, cache: TacticCache) -> ManagedStore | None:
    """A store's name is a hash of exact library versions, which only the installed FlashInfer can give."""
    version = flashinfer_version(cache)
    if release(version) < _STORE_FROM or installed_versions().get("flashinfer") != version:
        return None
    try:
        with warnings.catch_warnings(record=True):  # its other kernels warn of deprecations, whatever the filters
            from flashinfer.autotuner.autotuner import _collect_metadata
    except Exception:  # a broken installation can raise anything, and the single file needs none
        return None
    return ManagedStore.new(folder / STORE_NAME, {**_collect_metadata(), "gpu": cache.environment.device.name})


def _plugin_path(folder: Path, cache: TacticCache) -> Path:
    """An export of a version 1 cache keeps that cache's name."""
    earlier = folder / EXPORT_SUBFOLDER / (cache_1_stem(cache.problem, cache.environment) + CACHE_SUFFIX)
    current = earlier.with_name(file_stem(cache.problem, cache.environment.device) + CACHE_SUFFIX)
    return earlier if earlier.exists() else current
