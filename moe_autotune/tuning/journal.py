"""The journal: every finished measurement as one line of JSON, so that a stopped run resumes."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_autotune.backends import every_backend, find_backend
from moe_autotune.cache.folder import file_stem, locked
from moe_autotune.cache.migrations import journal_1_stems
from moe_autotune.cache.store import caches_for
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, write_error
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import from_record, to_record
from moe_autotune.measure.trial import Trial

JOURNAL_VERSION = 2
MAX_LINE_BYTES = 2**22


class Journal:
    """Trials by key, for one problem on one device. Threads and processes may share the file.

    Each line names the versions that its backend depends on, and is reused only where those are installed.
    """

    def __init__(self, folder: Path, problem: Problem, environment: Environment, *, fresh: bool = False) -> None:
        """With `fresh`, earlier lines are not reused; they stay in the file, where later ones override them."""
        self._stem = file_stem(problem, environment.device)
        self._versions = environment.versions
        self.path = folder / f"{self._stem}.jsonl"
        self._results: dict[str, Any] = {}
        self._run: set[str] = set()
        self._reused: set[str] = set()
        self._lock = threading.Lock()
        self.damaged_lines = 0
        with locked(self.path):  # also shows at once, and not after the first trial, if the folder is unusable
            if not exists(self.path):
                self._append(list(self._migrated_lines(problem, environment)))
            if exists(self.path) and not fresh:
                self._read()

    @property
    def trials_run(self) -> int:
        """The lines added since it was opened."""
        return len(self._run)

    @property
    def trials_reused(self) -> int:
        """The earlier lines that saved a measurement."""
        return len(self._reused - self._run)

    def find(self, key: dict[str, Any], kind: Any = Trial) -> tuple[Any, ...] | None:
        """The key's trials, or whatever else of that `kind` was added under it."""
        try:
            return from_record(tuple[kind, ...], self._results[_canonical(to_record(key))])
        except (KeyError, InputError):
            return None

    def forget(self, key: dict[str, Any]) -> bool:
        """Have a trial measured again, and say so, unless it was measured since the journal was opened."""
        name = _canonical(to_record(key))
        return name not in self._run and self._results.pop(name, None) is not None

    def count_reuse(self, key: dict[str, Any]) -> None:
        self._reused.add(_canonical(to_record(key)))

    def add(self, key: dict[str, Any], trials: tuple[Any, ...]) -> None:
        line = self._line(to_record(key), to_record(trials), self._versions)
        with self._lock, locked(self.path):
            self._append([line])
            self._results[_canonical(line["key"])] = line["trials"]
            self._run.add(_canonical(line["key"]))

    def _line(self, key: Mapping[str, Any], trials: Any, versions: Mapping[str, str]) -> dict[str, Any]:
        needed = _needed_versions(key, versions)
        return {"version": JOURNAL_VERSION, "scope": self._stem, "versions": needed, "key": key, "trials": trials}

    def _append(self, lines: list[dict[str, Any]]) -> None:
        if not lines:
            return
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
        try:
            with self.path.open("a+b") as file:
                size = file.seek(0, os.SEEK_END)
                torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" + text if torn else text)
        except OSError as error:
            raise write_error(self.path, error) from None

    def _read(self) -> None:
        for line in self._lines(self.path, JOURNAL_VERSION):
            if line.get("versions") == _needed_versions(line["key"], self._versions):
                self._results[_canonical(line["key"])] = line["trials"]

    def _migrated_lines(self, problem: Problem, here: Environment) -> Iterator[dict[str, Any]]:
        """The lines of the folder's version 1 journals, in today's form. Their files stay as they are."""
        folder = self.path.parent
        of_caches = [file.environment.versions for file in caches_for(folder, problem, here).values()]
        for stem, versions in journal_1_stems(problem, here, of_caches).items():
            path = folder / f"{stem}.jsonl"
            if exists(path):
                yield from (self._line(line["key"], line["trials"], versions) for line in self._lines(path, 1))

    def _lines(self, path: Path, version: int) -> Iterator[dict[str, Any]]:
        """Those of that format version that were written to a file of this name."""
        try:
            with path.open("rb") as file:
                while text := file.readline(MAX_LINE_BYTES):
                    line = _parse(text)
                    if line is None:
                        self.damaged_lines += bool(text.strip())
                    elif (line["version"], line["scope"]) == (version, path.stem):
                        yield line
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Choose another folder.") from None


def _needed_versions(key: Mapping[str, Any], versions: Mapping[str, str]) -> dict[str, str | None]:
    backend = key.get("backend")
    is_known = isinstance(backend, str) and backend in every_backend()
    libraries = find_backend(str(backend)).depends_on if is_known else versions
    return {library: versions.get(library) for library in libraries}


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    is_whole = isinstance(line, dict) and line.keys() >= {"version", "scope", "key", "trials"}
    return line if is_whole and isinstance(line["key"], dict) else None


def _canonical(key: object) -> str:
    return json.dumps(key, sort_keys=True)
