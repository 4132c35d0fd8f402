"""`moe-autotune plan`."""

import shutil
from pathlib import Path

import click

from moe_autotune.api import plan_job
from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import json_option, note, print_json
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.upgrade import Upgrade
from moe_autotune.report.plan_plot import write_plan_plot
from moe_autotune.report.upgrade_screen import upgrade_record, upgrade_screen

_WIDTH = 110


@click.command(cls=JobCommand, prints_notes=False, compares_releases=True)
@json_option
@click.option("--details", is_flag=True, help="Also show what tuning needs, for each backend. --backend implies it.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    is_flag=False,
    flag_value="plan.png",
    metavar="[FILE]",
    help="Also draw the memory, as PNG, SVG or PDF. Default: plan.png.",
)
def plan(job: Job, earlier: Job | None, as_json: bool, details: bool, plot: Path | None) -> None:
    """Say whether a server will start, on which kernel, and what to change if not. Needs no GPU.

    MODEL is a preset, a config.json, its folder or a hub id. It may also be a job file or a whole server line.
    With --engine-version twice, it says what changes from the first release to the second.

    \b
      moe-autotune plan deepseek-v3 --gpu H200 -dp 8 -ep
      moe-autotune plan --gpu B200 vllm serve nvidia/GLM-5.2-NVFP4 -pcp 4 -ep
      moe-autotune plan --config job.yaml
      moe-autotune plan serve.sh --gpu H100 --engine-version 0.30.0 --engine-version 0.36.0
    """
    result = plan_job(job)
    if plot:
        write_plan_plot(result.plan, plot)
        note(f"Wrote {plot}")
    upgrade = Upgrade(result.plan.replanned(earlier), result.plan) if earlier else None
    columns = shutil.get_terminal_size((_WIDTH, 0)).columns
    width = min(max(columns, 60), _WIDTH)
    if as_json:
        print_json(result.to_dict() | ({"upgrade": upgrade_record(upgrade)} if upgrade else {}))
    elif upgrade:
        click.echo(upgrade_screen(upgrade, result.remedies, width))
    else:
        click.echo(result.screen(width, details=details or bool(job.backends)))
    if result.plan.verdict is Verdict.DOES_NOT_FIT:
        raise click.exceptions.Exit(1)
