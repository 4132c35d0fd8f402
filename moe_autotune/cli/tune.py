"""`moe-autotune tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moe_autotune.cli.cluster_options import cluster_options, open_cluster
from moe_autotune.cli.job_options import job_options
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.errors import MoeAutotuneError
from moe_autotune.planning.job import Job

if TYPE_CHECKING:
    from moe_autotune.tuning.tuner import Outcome


@job_options
@click.command()
@click.option("-o", "--output", "folder", type=Path, metavar="DIR", default="tuned", help="For caches and journals.")
@click.option("--effort", metavar="NAME", help="quick, standard (the default), thorough or exhaustive.")
@click.option("--time-budget", metavar="TIME", help="Stop searching after this long, such as 10m.")
@click.option("--routing", metavar="NAME", help="power-law[:EXPONENT] (the default), balanced, or a trace file.")
@click.option("--seed", metavar="N", help="For the weights and the routing; 0 by default.")
@click.option("--deny", metavar="RULE", multiple=True, help="Leave out tactics: [BACKEND:]NAME=VALUE[,...].")
@click.option("--trial-timeout", metavar="TIME", help="A trial that takes longer has hung; 2m by default.")
@cluster_options
@json_option
def tune(
    job: Job, folder: Path, device: str | None, ray_address: str | None, fresh: bool, as_json: bool, **options: Any
) -> None:
    """Find the fastest correct tactic for each bucket, and write a cache. The same command resumes."""
    # Here, because they import torch, which --help should not wait for.
    from moe_autotune.cli.progress import shown_progress
    from moe_autotune.report.cache_screen import print_cache
    from moe_autotune.tuning.settings_reader import read_settings
    from moe_autotune.tuning.tasks import plan_tasks
    from moe_autotune.tuning.tuner import Tuner

    settings = read_settings({name: value for name, value in options.items() if value}, Path())
    with open_cluster(device, ray_address) as cluster:
        tuning = plan_tasks(job, cluster)
        tuning.require_some()
        for line in tuning.described():
            note(line)
        with shown_progress() as progress:
            outcome = Tuner(cluster, folder, progress, fresh=fresh).run(tuning.tasks, settings)
    tuned = {cache.problem for cache in outcome.caches.values()}
    if missing := [problem for problem in job.problems() if problem not in tuned]:
        raise MoeAutotuneError(f"No backend could be tuned for {missing[0]}. The lines above say why.")
    if as_json:
        print_json(_record(outcome))
        return
    screen = console()
    for path, cache in outcome.caches.items():
        print_cache(screen, cache, path)
    screen.print(f"{outcome.trials_run:,} trials run, {outcome.trials_reused:,} reused from the journal.")


def _record(outcome: "Outcome") -> dict[str, Any]:
    path, cache = next(iter(outcome.caches.items()))  # the ranks with the most experts
    return {
        "cache": str(path.absolute()),
        "caches": [str(each.absolute()) for each in outcome.caches],
        "device": cache.environment.device.name,
        "backend": cache.recommended,
        "limited_by": cache.backends[cache.recommended].limited_by,
        "trials_run": outcome.trials_run,
        "trials_reused": outcome.trials_reused,
        "buckets": [
            {**{name: value for name, value in vars(winner).items() if name != "params"}, "tactic": tactic}
            for winner, tactic in zip(
                cache.backends[cache.recommended].winners, cache.tactics(cache.recommended), strict=True
            )
        ],
    }
