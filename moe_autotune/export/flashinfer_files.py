"""FlashInfer's two tuner formats: the single JSON file, and the managed store with a file for each entry."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import locked
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, read_text, write_atomically, write_error
from moe_autotune.core.units import MIB
from moe_autotune.core.versions import release
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.export.flashinfer_keys import OPERATOR, RUNNER, Dtype, Key, flashinfer_version

FILE_NAME = "flashinfer_autotune.json"  # these two are in an export
STORE_NAME = "flashinfer_store"
MAX_FILE_BYTES = 64 * MIB
MAX_FOLDERS = 10_000

_ANY_VALUE = "*"
_METADATA = "_metadata"
_SCHEMA = "v2"
_MANIFEST = "manifest.json"
# FlashInfer ignores a file that leaves one of these out. None of them changes what a tactic means.
_OTHER_LIBRARIES = ("cuda", "cublas", "cudnn", "cudnn_frontend", "cutlass_dsl")
# What FlashInfer's tuner asks of a CUTLASS MoE entry. It times any entry without this again, and overwrites it.
_PROFILING_POLICY = ["cuda_graph_profile_replays", None, "l2_cache_policy", "hot"]
_POLICY_IN_FILES_FROM = (0, 7, 1)


@dataclass(frozen=True)
class SingleFile:
    """What `AutoTuner.load_configs` reads."""

    path: Path
    content: Mapping[str, Any]

    @classmethod
    def for_export(cls, path: Path, cache: TacticCache) -> "SingleFile":
        """A new one, unless an earlier export's suits the cache: FlashInfer may have saved other operators into it."""
        new = cls(path, {_METADATA: file_metadata(cache)})
        if not exists(path):
            return new
        read_text(path, MAX_FILE_BYTES)  # FlashInfer saves it for its owner alone, and unreadable is not damaged
        try:
            earlier = cls.load(path)
        except InputError:
            return new
        reason = mismatch(earlier, cache) if earlier.metadata else f"{path} names no GPU or release"
        if reason and earlier._was_saved_by_tuner():
            raise InputError(f"{reason}, and FlashInfer has saved entries into it. Move it, or choose another folder.")
        return new if reason else earlier

    @classmethod
    def load(cls, path: Path) -> "SingleFile":
        content = _read_object(path)
        for key, value in content.items():
            is_entry = key.startswith("(") and isinstance(value, list) and len(value) >= 2
            if not (isinstance(value, dict) if key == _METADATA else is_entry or key.startswith("_")):
                raise InputError(
                    f"{path} is not a FlashInfer autotune file: it has no use for {key!r:.60}. "
                    "Give the path that the engine logs when it tunes."
                )
        return cls(path, content)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.content.get(_METADATA, {})

    def stored_keys(self) -> list[str]:
        return list(self.content)

    def holds(self, key: Key, tactic_id: int) -> bool:
        return self.content.get(str(key), [])[:2] == [RUNNER, tactic_id]

    def stored_id(self, key: Key) -> object:
        return self.content.get(str(key), [RUNNER, None])[1]

    def was_tuned(self, key: Key, exported_id: int | None = None) -> bool:
        """Whether FlashInfer's tuner may have chosen the entry. It adds a profiling policy, and we never do.

        An older one adds none, so there only the id that we are known to have exported is taken for ours.
        """
        entry = self.content.get(str(key), [])
        if release(str(self.metadata.get("flashinfer_version"))) >= _POLICY_IN_FILES_FROM:
            return len(entry) > 2
        return entry not in ([], [RUNNER, exported_id])

    def write(self, entries: Mapping[Key, int], unwanted: Iterable[Key] = ()) -> list[Path]:
        """Save the file with these entries added to its own, less the `unwanted`."""
        removed = set(map(str, unwanted))
        kept = {key: entry for key, entry in self.content.items() if key not in removed}
        added = {str(key): [RUNNER, tactic_id] for key, tactic_id in entries.items()}
        write_atomically(self.path, json.dumps({**kept, **added}, indent=2) + "\n")
        return [self.path]

    def merge(self, entries: Mapping[Key, int]) -> None:
        """Add these entries to whatever the file holds by now, since another export may have been first."""
        with locked(path := self.path.resolve()):
            SingleFile.load(path).write(entries)

    def _was_saved_by_tuner(self) -> bool:
        """It names exact libraries in a file that it makes, and adds a key of its own to one of ours."""
        has_other_keys = any(key != _METADATA and not key.startswith(f"('{OPERATOR}") for key in self.content)
        return has_other_keys or self.metadata.get("cuda_version") != _ANY_VALUE


@dataclass(frozen=True)
class ManagedStore:
    """One environment's folder in the store that `autotune_v2` reads."""

    path: Path
    metadata: Mapping[str, Any]

    @classmethod
    def new(cls, root: Path, metadata: Mapping[str, str]) -> "ManagedStore":
        manifest = {**metadata, "cache_schema": _SCHEMA}
        name = _sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")))[:16]
        return cls(root / _SCHEMA / name, manifest)

    def stored_keys(self) -> list[str]:
        return [str(_read_entry(path).get("key")) for path in (self.path / "entries").glob("*.json")]

    def holds(self, key: Key, tactic_id: int) -> bool:
        entry, wanted = _read_entry(self._entry_path(key)), _entry(key, tactic_id)
        return all(entry.get(name) == wanted[name] for name in ("key", "runner", "tactic", "profiling_policy"))

    def stored_id(self, key: Key) -> object:
        return _read_entry(self._entry_path(key)).get("tactic")

    def was_tuned(self, key: Key, exported_id: int | None = None) -> bool:
        """Whether FlashInfer's tuner wrote the entry. It writes the same fields as we do, but on several lines."""
        try:
            return "\n" in read_text(self._entry_path(key), MAX_FILE_BYTES).strip()
        except InputError:
            return False

    def write(self, entries: Mapping[Key, int], unwanted: Iterable[Key] = ()) -> list[Path]:
        """Add these entries to the store's own, less the `unwanted`."""
        for path in map(self._entry_path, unwanted):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise write_error(path, error) from None
        if not (manifest := self.path / _MANIFEST).exists():
            write_atomically(manifest, json.dumps(self.metadata, indent=2, sort_keys=True))
        for key, tactic_id in entries.items():
            write_atomically(self._entry_path(key), json.dumps(_entry(key, tactic_id), sort_keys=True))
        return [manifest, *map(self._entry_path, entries)]

    def merge(self, entries: Mapping[Key, int]) -> None:
        """As `write`: with a file for each entry, writers cannot lose each other's."""
        self.write(entries)

    def _entry_path(self, key: Key) -> Path:
        return self.path / "entries" / f"{_sha256(str(key))[:24]}.json"


TunerFile = SingleFile | ManagedStore


def identity(cache: TacticCache) -> dict[str, str]:
    """The fields of FlashInfer's metadata that a cache's tactics depend on."""
    return {"flashinfer_version": flashinfer_version(cache), "gpu": cache.environment.device.name}


def file_metadata(cache: TacticCache) -> dict[str, str]:
    return identity(cache) | {f"{library}_version": _ANY_VALUE for library in _OTHER_LIBRARIES}


def mismatch(file: TunerFile, cache: TacticCache) -> str | None:
    for name, tuned in identity(cache).items():
        if (stored := file.metadata.get(name, _ANY_VALUE)) not in (tuned, _ANY_VALUE):
            return f"{file.path} is for {name} {stored!r:.60}, but the tactics are for {tuned!r}"
    return None


def find_tuner_files(path: Path) -> list[TunerFile]:
    """A single file with the other ranks' files beside it, or every store and engine's file below a folder."""
    if not os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
        # The engines log one rank's path, and vLLM discards the files of ranks that differ in size.
        patterns = [engine.rank_files for engine in ENGINES.values() if fnmatch(path.name, engine.rank_files)]
        siblings = [sibling for pattern in patterns for sibling in path.parent.glob(pattern)]
        return [SingleFile.load(each) for each in sorted({path, *siblings})]
    found: list[TunerFile] = []
    walk = os.walk(path)
    for folder, subfolders, names in itertools.islice(walk, MAX_FOLDERS):
        if _MANIFEST in names and Path(folder).parent.name == _SCHEMA:
            found.append(ManagedStore(Path(folder), _read_object(Path(folder, _MANIFEST))))
            subfolders.clear()
        for name in names:
            if any(fnmatch(name, engine.tuner_files) for engine in ENGINES.values()):
                found.append(SingleFile.load(Path(folder, name)))
    if next(walk, None):
        raise InputError(f"{path} has more than {MAX_FOLDERS:,} folders. Give the engine's autotune folder itself.")
    return sorted(found, key=lambda each: each.path)


def _entry(key: Key, tactic_id: int) -> dict[str, object]:
    return {
        "key": str(key),
        "key_fields": _key_fields(key),  # lets FlashInfer read the entry at start-up, not during a request
        "runner": RUNNER,
        "tactic": tactic_id,
        "profiling_policy": _PROFILING_POLICY,
    }


def _key_fields(value: object) -> object:
    if isinstance(value, tuple):
        return {"__tuple__": [_key_fields(item) for item in value]}
    return {"__dtype__": str(value)} if isinstance(value, Dtype) else value


def _read_entry(path: Path) -> dict[str, Any]:
    """Empty if it is absent or damaged, which FlashInfer too takes as a miss."""
    try:
        return _read_object(path)
    except InputError:
        return {}


def _read_object(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Delete it, and let it be written again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a FlashInfer autotune file. Give the path that the engine logs when it tunes.")
    return content


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
