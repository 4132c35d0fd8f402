"""`moe-autotune layouts`."""

from dataclasses import replace

import click

from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import json_option, print_json
from moe_autotune.core.errors import InputError
from moe_autotune.core.values import parse_count
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.what_if.layouts import MOST_GPUS, fewest_gpus, rank_layouts
from moe_autotune.readers.gpus import find_live_gpu
from moe_autotune.report.layouts_screen import layouts_record, layouts_screen


@click.command(cls=JobCommand)
@click.option("--num-gpus", metavar="N", help="How many GPUs to use. Default: as many as the deployment's flags use.")
@json_option
def layouts(job: Job, num_gpus: str | None, as_json: bool) -> None:
    """Rank the ways to divide a model among some GPUs. Needs no GPU.

    Each layout is planned with the deployment's other flags, such as --max-model-len.

    \b
      moe-autotune layouts qwen3-235b-a22b-fp8 --gpu H200 --num-gpus 8
      moe-autotune layouts deepseek-v3 --gpu B200 --num-gpus 8 --max-model-len 32K
    """
    count = parse_count(job.deployment.num_gpus if num_gpus is None else num_gpus, "--num-gpus", most=MOST_GPUS)
    device = job.gpu or find_live_gpu()[0]
    job = replace(job, gpu=device)
    ranked = rank_layouts(job, device, count)
    if not ranked:
        raise InputError(f"No layout divides these experts among {count} GPUs. Give another --num-gpus.")
    fewer = fewest_gpus(job, device, count)
    if as_json:
        print_json(layouts_record(ranked, fewer))
    else:
        click.echo(layouts_screen(ranked, fewer))
    if ranked[0].plan.verdict is Verdict.DOES_NOT_FIT:
        raise click.exceptions.Exit(1)
