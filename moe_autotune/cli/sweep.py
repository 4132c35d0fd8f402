"""`moe-autotune sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from moe_autotune.cli.cluster_options import cluster_options, open_cluster
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.report.sweep_results import SweepResults, SweepRow, read_latencies
from moe_autotune.sweeps.baseline import Drift, compare

if TYPE_CHECKING:
    from moe_autotune.sweeps.sweep_file import Sweep
    from moe_autotune.workers.cluster import Cluster


@click.command()
@click.argument("source", metavar="SWEEP.yaml")
@click.option("-o", "--output", "folder", type=Path, metavar="DIR", default="results", help="For results and journals.")
@click.option("--baseline", type=Path, metavar="OLD", help="An earlier sweep's folder. Exit 1 unless all pass.")
@click.option("--dry-run", is_flag=True, help="Only plan, for the file's `gpu` if it names one. Writes nothing.")
@cluster_options
@json_option
def sweep(
    source: str,
    folder: Path,
    baseline: Path | None,
    dry_run: bool,
    device: str | None,
    ray_address: str | None,
    fresh: bool,
    as_json: bool,
) -> None:
    """Tune and time every combination in a file or preset, into results.csv, results.json and report.html."""
    from moe_autotune.sweeps.sweep_file import read_sweep
    from moe_autotune.workers.cluster import preset_cluster

    spec = read_sweep(source)
    old = read_latencies(baseline) if baseline and not dry_run else None
    if baseline and not fresh and folder.resolve() in (baseline.resolve(), baseline.resolve().parent):
        raise InputError(
            f"{folder} would resume the baseline and compare it with itself. Choose another -o, or --fresh."
        )
    if dry_run and spec.gpu and not device:
        results = _run(spec, preset_cluster(spec.gpu), None, old, fresh)
    else:
        with open_cluster(device or spec.device, ray_address) as cluster:
            results = _run(spec, cluster, None if dry_run else folder, old, fresh)
    comparison = None if old is None else compare(results.rows, old)
    if as_json:
        print_json({**results.record(), "baseline": comparison})
    else:
        _print(results, comparison)
    if dry_run:
        return
    if comparison and comparison.regressions:
        raise MoeAutotuneError(f"{len(comparison.regressions)} of {comparison.compared} cases regressed.")
    if comparison and comparison.too_noisy:
        raise MoeAutotuneError(
            f"{len(comparison.too_noisy)} of {comparison.compared} cases are too noisy to judge. "
            "Run the noisier sweep again on a quiet machine, with --fresh."
        )
    if not any(row.status == "ok" for row in results.rows):
        raise MoeAutotuneError("No case ran. Each row gives its reason.")


def _run(
    spec: "Sweep", cluster: "Cluster", folder: Path | None, old: list[SweepRow] | None, fresh: bool
) -> SweepResults:
    """Plan, and measure if there is a folder to write to."""
    from moe_autotune.cli.progress import shown_progress
    from moe_autotune.report.sweep_page import status_counts
    from moe_autotune.sweeps.measure import run_series
    from moe_autotune.sweeps.results_folder import record_sweep
    from moe_autotune.sweeps.series import plan_sweep
    from moe_autotune.tuning.tuner import Tuner

    series = plan_sweep(spec, cluster)
    rows = {row.case: row for each in series for row in each.rows}
    results = SweepResults(spec.name, cluster.environment, tuple(rows.values()))
    if old is not None and not compare(results.rows, old).compared:
        raise InputError("The baseline timed none of this sweep's cases. Give the results of the same sweep file.")
    if folder is None:
        return results
    note(f"{spec.name}, on {cluster.environment.device.name}. {status_counts(results.rows)}")
    with shown_progress() as progress:
        tuner = Tuner(cluster, folder, progress, fresh=fresh)
        results = record_sweep(results, run_series(series, spec.settings, tuner), folder, note)
    note(f"{tuner.trials_run:,} trials run, {tuner.trials_reused:,} reused from the journal.")
    return results


def _print(results: SweepResults, comparison: Drift | None) -> None:
    from moe_autotune.report.sweep_screen import print_sweep

    screen = console()
    print_sweep(screen, results)
    if comparison:
        lines = [
            f"Against the baseline: {comparison.compared:,} cases compared, {comparison.unmatched:,} not in this sweep."
        ]
        lines += [f"  faster: {line}" for line in comparison.improvements]
        lines += [f"  TOO NOISY TO JUDGE: {line}" for line in comparison.too_noisy]
        lines += [f"  REGRESSION: {line}" for line in comparison.regressions]
        screen.print("\n".join(lines), soft_wrap=True)
