"""`moe-autotune selftest`."""

import contextlib
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from moe_autotune.cli.cluster_options import device_option
from moe_autotune.cli.output import json_option, note, print_json
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.values import parse_duration, shown


@click.command()
@click.option("-o", "--output", "path", type=Path, metavar="FILE", default="selftest.json", help="For the results.")
@click.option("--only", metavar="TEXT", multiple=True, help="Run the steps whose name holds this, such as kernels.")
@click.option("--time-limit", metavar="TIME", default="7m30s", show_default=True, help="Later steps are skipped.")
@device_option
@json_option
def selftest(path: Path, only: tuple[str, ...], time_limit: str, device: str | None, as_json: bool) -> None:
    """Check kernels, graphs, memory and tuning on this machine, and time them beside the installed peers."""
    deadline_s = time.monotonic() + min(parse_duration(time_limit, "--time-limit"), 86_400)
    from moe_autotune.selftest.run import Report, run_steps
    from moe_autotune.selftest.stages import plan_stages
    from moe_autotune.workers.cluster import compiling_slot, local_cluster

    path = path if path.suffix.lower() == ".json" else path / "selftest.json"
    cluster = local_cluster(device)
    report = Report(cluster.environment)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        stages = plan_stages(cluster.environment, cluster.slots[0].device, Path(folder))
        for stage in stages if only else ():
            stage.steps[:] = [step for step in stage.steps if any(text.lower() in step.name.lower() for text in only)]
        if not any(stage.steps for stage in stages):
            raise InputError(f"No step's name holds {shown(only[0])}. Try kernels, memory, tune, latency or engine.")
        report.save(path)
        note(f"Self-test on {cluster.environment.device.name}; results go to {path} as they come.")
        for stage in stages:
            processes = min(compiling_slot().compile_workers, 8) if stage.parallel else 1
            with contextlib.closing(run_steps(stage.steps, deadline_s, processes, cluster.slots[0].device)) as results:
                for result in results:
                    report.steps.append(result)
                    report.save(path)
                    click.echo(f"{result.status:8}{result.name}: {result.detail}", err=as_json)
    report.finished = True
    report.save(path)
    counts = Counter(result.status for result in report.steps)
    click.echo(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")), err=as_json)
    if as_json:
        print_json(report.record())
    if counts["failed"] or not counts["passed"]:
        raise MoeAutotuneError(f"The self-test {'failed' if counts['failed'] else 'could run nothing'}. See {path}.")
