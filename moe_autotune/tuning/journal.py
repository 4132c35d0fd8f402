"""The journal: every finished measurement as one line of JSON, so that a stopped run resumes."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from moe_autotune.cache.folder import file_stem, locked
from moe_autotune.environment import Environment
from moe_autotune.errors import InputError
from moe_autotune.files import write_error
from moe_autotune.measure.trial import Trial
from moe_autotune.problem import Problem
from moe_autotune.records import from_record, to_record

JOURNAL_VERSION = 1
MAX_LINE_BYTES = 2**22


class Journal:
    """Trials by key, for one problem in one environment. Threads and processes may share the file."""

    def __init__(self, folder: Path, problem: Problem, environment: Environment, *, fresh: bool = False) -> None:
        """With `fresh`, earlier lines are not reused; they stay in the file, where later ones override them."""
        self._stem = file_stem(problem, environment)
        self.path = folder / f"{self._stem}.jsonl"
        self._results: dict[str, Any] = {}
        self._run: set[str] = set()
        self._reused: set[str] = set()
        self._lock = threading.Lock()
        self.damaged_lines = 0
        with locked(self.path):  # also shows at once, and not after the first trial, if the folder is unusable
            if self.path.exists() and not fresh:
                self._read()

    @property
    def trials_run(self) -> int:
        """The lines added since it was opened."""
        return len(self._run)

    @property
    def trials_reused(self) -> int:
        """The earlier lines that saved a measurement."""
        return len(self._reused - self._run)

    def find(self, key: dict[str, Any]) -> tuple[Trial, ...] | None:
        try:
            return from_record(tuple[Trial, ...], self._results[_canonical(to_record(key))])
        except (KeyError, InputError):
            return None

    def forget(self, key: dict[str, Any]) -> bool:
        """Have a trial measured again, and say so, unless it was measured since the journal was opened."""
        name = _canonical(to_record(key))
        return name not in self._run and self._results.pop(name, None) is not None

    def count_reuse(self, key: dict[str, Any]) -> None:
        self._reused.add(_canonical(to_record(key)))

    def add(self, key: dict[str, Any], trials: tuple[Trial, ...]) -> None:
        record = to_record({"version": JOURNAL_VERSION, "scope": self._stem, "key": key, "trials": trials})
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        with self._lock, locked(self.path):
            try:
                self._append(line)
            except OSError as error:
                raise write_error(self.path, error) from None
            self._results[_canonical(record["key"])] = record["trials"]
            self._run.add(_canonical(record["key"]))

    def _append(self, line: bytes) -> None:
        with self.path.open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)

    def _read(self) -> None:
        try:
            with self.path.open("rb") as file:
                while line := file.readline(MAX_LINE_BYTES):
                    self._take(line)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Choose another folder.") from None

    def _take(self, line: bytes) -> None:
        try:
            record = json.loads(line)
            if record["version"] == JOURNAL_VERSION and record["scope"] == self._stem:
                self._results[_canonical(record["key"])] = record["trials"]
        except (ValueError, KeyError, TypeError, RecursionError):
            self.damaged_lines += bool(line.strip())


def _canonical(key: object) -> str:
    return json.dumps(key, sort_keys=True)
