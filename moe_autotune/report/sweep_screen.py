"""A sweep's results, for the terminal."""

import itertools

from rich.console import Console

from moe_autotune.report.cache_screen import screen_table
from moe_autotune.report.sweep_page import status_counts, timed_cells, untimed_cells
from moe_autotune.report.sweep_results import SweepResults

_COLUMNS = ("Tokens", "Latency", "Spread", "Gain", "TFLOP/s", "GB/s", "Over roofline", "Measured")


def print_sweep(screen: Console, results: SweepResults) -> None:
    timed = (row for row in results.rows if row.status == "ok")
    for series, rows in itertools.groupby(timed, key=lambda row: row.series):
        screen.print(f"\n{series}", style="bold", soft_wrap=True)
        screen.print(screen_table([{name: cells[name] for name in _COLUMNS} for cells in map(timed_cells, rows)]))
    if others := untimed_cells(results.rows):
        screen.print()
        screen.print(screen_table(others))
    screen.print(f"\n{status_counts(results.rows)}")
