"""Keeps a running sweep's results in its folder."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from moe_autotune.files import write_atomically
from moe_autotune.report.sweep_page import sweep_page
from moe_autotune.report.sweep_results import Row, SweepResults

# Each save writes every row, so a save for each series would take time by the square of the sweep's size.
# What a kill keeps out of the tables is in the journals.
_MOST_SAVES = 10


def record_sweep(planned: SweepResults, series_rows: Iterable[tuple[Row, ...]], folder: Path) -> SweepResults:
    """Save the tables as the series finish, and the page too when the sweep ends or is stopped."""
    rows = {row.case: row for row in planned.rows}
    cases_per_save = sum(row.status == "planned" for row in planned.rows) / _MOST_SAVES
    unsaved_cases = 0
    has_news = False  # without any, a stopped sweep leaves an earlier run's files alone

    def so_far() -> SweepResults:
        return replace(planned, rows=tuple(rows.values()))

    try:
        for finished in series_rows:
            changed = {row.case: row for row in finished if row != rows[row.case]}
            rows.update(changed)
            unsaved_cases += len(changed)
            has_news = has_news or bool(changed)
            if changed and unsaved_cases >= cases_per_save:
                so_far().save(folder)
                unsaved_cases = 0
        has_news = True
    finally:
        if has_news:
            so_far().save(folder)
            write_atomically(folder / "report.html", sweep_page(so_far()))
    return so_far()
