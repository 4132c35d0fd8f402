"""Keeps a running sweep's results in its folder, without losing those of an earlier one."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from moe_autotune.core.files import exists, read_text, write_atomically, write_error
from moe_autotune.core.records import to_record
from moe_autotune.report.sweep_page import sweep_page
from moe_autotune.report.sweep_results import MAX_RESULTS_BYTES, SweepResults, SweepRow, read_latencies

_FILES = ("results.json", "results.csv", "report.html")
# Each save writes every row, so a save for each series would take time by the square of the sweep's size.
# What a kill keeps out of the tables is in the journals.
_MOST_SAVES = 10


@dataclass(frozen=True)
class _Earlier:
    """The measurements that a folder's files hold."""

    cases: frozenset[str] | None = frozenset()  # None if the files cannot be read, and so may hold anything
    environment: object = None

    @classmethod
    def load(cls, folder: Path) -> "_Earlier":
        if not any(exists(folder / name) for name in _FILES):
            return cls()
        try:
            cases = frozenset(row.case for row in read_latencies(folder))
            return cls(cases, json.loads(read_text(folder / _FILES[0], MAX_RESULTS_BYTES))["environment"])
        except (ValueError, KeyError):
            return cls(None)

    def is_covered_by(self, results: SweepResults) -> bool:
        """Whether those results time every case again, on the same device and libraries."""
        if not self.cases:
            return self.cases is not None
        timed = {row.case for row in results.rows if row.status == "ok"}
        return self.cases <= timed and self.environment == to_record(results.environment)


def record_sweep(
    planned: SweepResults,
    series_rows: Iterable[tuple[SweepRow, ...]],
    folder: Path,
    note: Callable[[str], object] = lambda message: None,
) -> SweepResults:
    """Save the tables as the series finish, and the page too when the sweep ends or is stopped.

    Earlier measurements stay until these cover them. A sweep that ends with other ones sets them aside.
    """
    earlier = _Earlier.load(folder)
    rows = {row.case: row for row in planned.rows}
    cases_per_save = sum(row.status == "planned" for row in planned.rows) / _MOST_SAVES
    unsaved_cases = 0
    has_news = False  # without any, a stopped sweep writes nothing

    def so_far() -> SweepResults:
        return replace(planned, rows=tuple(rows.values()))

    try:
        for finished in series_rows:
            changed = {row.case: row for row in finished if row != rows[row.case]}
            rows.update(changed)
            unsaved_cases += len(changed)
            has_news = has_news or bool(changed)
            if changed and unsaved_cases >= cases_per_save:
                unsaved_cases = 0
                if earlier.is_covered_by(so_far()):
                    so_far().save(folder)
        has_news = True
        if not earlier.is_covered_by(so_far()) and any(row.status == "ok" for row in rows.values()):
            note(f"This sweep does not repeat the earlier one, whose results are now in {_set_aside(folder)}")
            earlier = _Earlier()
    finally:
        if not earlier.is_covered_by(so_far()):
            note(f"The earlier results in {folder} stay as they were.")
        elif has_news:
            so_far().save(folder)
            write_atomically(folder / "report.html", sweep_page(so_far()))
            note(f"Wrote results.csv, results.json and report.html in {folder}")
    return so_far()


def _set_aside(folder: Path) -> Path:
    """Copy the files to a new subfolder, which `--baseline` takes like any other."""
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not exists(name))
    try:
        aside.mkdir()
        for name in _FILES:
            if exists(folder / name):
                shutil.copy2(folder / name, aside)
    except OSError as error:
        raise write_error(aside, error) from None
    return aside
