"""`moe-autotune layouts`."""

from pathlib import Path

import click

from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import json_option, print_json
from moe_autotune.core.errors import InputError
from moe_autotune.core.values import parse_count
from moe_autotune.planning.job import Job
from moe_autotune.planning.what_if.layouts import MOST_GPUS
from moe_autotune.planning.what_if.sizing import size_for
from moe_autotune.readers.gpus import find_live_gpu, read_gpu
from moe_autotune.report.layouts_screen import layouts_record, layouts_screen

_MOST_REQUESTS = 2**20
_MOST_KINDS = 32


@click.command(cls=JobCommand)
@click.option("--gpu", "gpus", metavar="NAME", multiple=True, help="A preset or a YAML file. Repeat it to compare.")
@click.option("--concurrency", metavar="N", help="How many requests of the full length must run at once.")
@click.option("--num-gpus", metavar="N", help="How many GPUs one server has. Default: the fewest that will do.")
@json_option
def layouts(job: Job, gpus: tuple[str, ...], concurrency: str | None, num_gpus: str | None, as_json: bool) -> None:
    """Find how many GPUs a model needs, and rank the ways to divide it. It judges memory, not speed. Needs no GPU.

    Each layout is planned with the deployment's other flags, such as --max-model-len. A deployment whose flags use
    several GPUs keeps that many, unless --concurrency or --num-gpus is given.

    \b
      moe-autotune layouts deepseek-v3 --gpu H200 --gpu B200 --max-model-len 32K --concurrency 128
      moe-autotune layouts qwen3-235b-a22b-fp8 --gpu H200 --num-gpus 8
    """
    requests = None if concurrency is None else parse_count(concurrency, "--concurrency", most=_MOST_REQUESTS)
    if len(gpus) > _MOST_KINDS:
        raise InputError(f"--gpu is given {len(gpus)} times, and the limit is {_MOST_KINDS}.")
    devices = [read_gpu(name, Path()) for name in gpus] or [job.gpu or find_live_gpu()[0]]
    count = _count(job, num_gpus, requests)
    sizings = [size_for(job, device, count, requests) for device in dict.fromkeys(devices)]
    sizings.sort(key=lambda sizing: (not sizing.is_enough, sizing.best.num_gpus))
    if as_json:
        print_json(layouts_record(sizings))
    else:
        click.echo(layouts_screen(sizings))
    if not sizings[0].is_enough:
        raise click.exceptions.Exit(1)


def _count(job: Job, num_gpus: str | None, requests: int | None) -> int | None:
    """Of one server's GPUs. None if it is to be found."""
    if num_gpus is not None:
        return parse_count(num_gpus, "--num-gpus", most=MOST_GPUS)
    if requests is None and job.deployment.num_gpus > 1:
        return parse_count(job.deployment.num_gpus, "--num-gpus", most=MOST_GPUS)
    return None
