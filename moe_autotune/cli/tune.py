"""`moe-autotune tune`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moe_autotune import api
from moe_autotune.cli.cluster_options import cluster_options, open_cluster
from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.core.requirements import require
from moe_autotune.planning.job import Job

if TYPE_CHECKING:
    from moe_autotune.tuning.tuner import Outcome

_UNLISTED = ("params", "routing_us", "tuner_entries", "doubt")  # of a winner's fields


@click.command(cls=JobCommand)
@click.option("-o", "--output", "folder", type=Path, metavar="DIR", default="tuned", help="For caches and journals.")
@click.option("--effort", metavar="NAME", help="none, quick, standard (the default), thorough or exhaustive.")
@click.option("--time-budget", metavar="TIME", help="Stop after this long, such as 10m.")
@click.option(
    "--sizes", metavar="LIST", help="What decides the advice: decode, prefill, or tokens in a step, such as 8,64,4096."
)
@click.option("--routing", metavar="NAME", help="power-law[:EXPONENT] (the default), balanced, or a trace file.")
@click.option("--seed", metavar="N", help="For the weights and the routing; 0 by default.")
@click.option("--deny", metavar="RULE", multiple=True, help="Leave out tactics: [BACKEND:]NAME=VALUE[,...].")
@click.option(
    "--allow-varying", is_flag=True, help="Let a winner's output differ from run to run, where today's does not."
)
@click.option("--trial-timeout", metavar="TIME", help="A trial that takes longer has hung; 2m by default.")
@click.option("--dry-run", is_flag=True, help="Say what would be tuned, and write nothing. With --gpu it needs none.")
@cluster_options
@json_option
def tune(
    job: Job,
    folder: Path,
    device: str | None,
    ray_address: str | None,
    fresh: bool,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Tune a server's MoE layer, time every kernel that its engine has, and say what to serve with.

    Give it the serve command, on the GPU and in the image that will serve. With --backend, or on a CPU, it only
    finds the fastest correct tactic for each bucket, and writes a cache. The same command resumes.
    """
    require("torch", "filelock")
    # Here, because they import torch, which --help should not wait for.
    from moe_autotune.advice.report import print_advice
    from moe_autotune.cli.progress import shown_progress
    from moe_autotune.report.cache_screen import print_cache

    if dry_run:
        _dry_run(job, options, device, ray_address, as_json)
        return
    with open_cluster(device, ray_address) as cluster, shown_progress() as progress:
        outcome, result = api.tune_job(job, options, cluster, folder, progress, fresh=fresh)
    if as_json:
        print_json({**_record(outcome), "advice": result.advice, "no_advice": result.no_advice})
        return
    screen = console()
    for path, cache in outcome.caches.items():
        if result.advice:
            screen.print(f"Wrote {path}. `moe-autotune show` prints each bucket's tactics.", soft_wrap=True)
        else:
            print_cache(screen, cache, path, {})
    screen.print(f"{outcome.trials_run:,} trials run, {outcome.trials_reused:,} reused from the journal.")
    if result.advice:
        screen.print()
        print_advice(screen, result.advice)


def _dry_run(job: Job, options: dict[str, Any], device: str | None, ray_address: str | None, as_json: bool) -> None:
    from moe_autotune.advice.agenda import make_agenda
    from moe_autotune.workers.cluster import preset_cluster

    say = note if as_json else click.echo
    gpu = None if device or ray_address else job.gpu
    with contextlib.nullcontext(preset_cluster(gpu)) if gpu else open_cluster(device, ray_address) as cluster:
        agenda = make_agenda(job, options, cluster, say)
    if sizes := agenda.sizes:
        say(f"They would be compared in {len(sizes)} buckets, up to {sizes[-1].tokens:,} tokens.")
    say("This was a dry run: nothing was measured or written.")
    if as_json:
        tasks = [
            {"backend": task.space.name, "problem": task.space.problem, "buckets": task.plan.buckets}
            for task in agenda.tasks.tasks
        ]
        kernels = [entrant.kernel.name for entrant in agenda.lineup.entrants] if agenda.lineup else []
        record = {
            "dry_run": True,
            "device": cluster.environment.device.name,
            "tasks": tasks,
            "skipped": agenda.tasks.skipped,
            "compared_kernels": kernels,
            "no_advice": agenda.no_advice,
        }
        print_json(record)


def _record(outcome: "Outcome") -> dict[str, Any]:
    path, cache = next(iter(outcome.caches.items()))  # the ranks with the most experts
    result = cache.backends[cache.recommended]
    buckets = []
    for winner, tactic in zip(result.winners, cache.tactics(cache.recommended), strict=True):
        listed = {name: value for name, value in vars(winner).items() if name not in _UNLISTED}
        buckets.append({**listed, "tactic": tactic})
    return {
        "cache": str(path.absolute()),
        "caches": [str(each.absolute()) for each in outcome.caches],
        "device": cache.environment.device.name,
        "backend": cache.recommended,
        "limited_by": result.limited_by,
        "trials_run": outcome.trials_run,
        "trials_reused": outcome.trials_reused,
        "buckets": buckets,
    }
