"""`moe-autotune tactics`."""

import contextlib
from itertools import islice
from typing import Any

import click

from moe_autotune.backends import find_backend
from moe_autotune.backends.space import Compiled, Space
from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import console, json_option, print_json
from moe_autotune.core.environment import describe_device
from moe_autotune.core.errors import InputError, MoeAutotuneError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import format_tokens
from moe_autotune.core.values import parse_count
from moe_autotune.core.versions import installed_versions
from moe_autotune.planning.job import Job
from moe_autotune.planning.tuning_plan import plan_tuning
from moe_autotune.readers.gpus import find_live_gpu

Listing = dict[int, list[Tactic]]
Builds = dict[tuple[Tactic, int], Compiled | str]


@click.command(cls=JobCommand)
@click.option("--compile", "build", is_flag=True, help="Build each one, for its registers, spills and shared memory.")
@click.option("--limit", metavar="N", help="Keep the first N of each bucket.")
@json_option
def tactics(job: Job, build: bool, limit: str | None, as_json: bool) -> None:
    """List one backend's candidates (triton by default), in the order that search starts from. Needs no GPU."""
    most = None if limit is None else parse_count(limit, "--limit")
    space, buckets = _space_and_buckets(job)
    listing = {tokens: list(islice(space.listing(tokens), most)) for tokens in buckets}
    builds = _compile(space, listing) if build else {}
    if as_json:
        rows = [{"tokens": n, "tactics": [_record(t, builds.get((t, n))) for t in listing[n]]} for n in listing]
        print_json({"backend": space.name, "device": space.device.name, "buckets": rows})
    else:
        from moe_autotune.report.tactics_screen import print_tactics

        print_tactics(console(), space, listing, builds)
    if failures := sum(isinstance(result, str) for result in builds.values()):
        raise MoeAutotuneError(f"{failures} of {len(builds)} tactics did not compile.")


def _space_and_buckets(job: Job) -> tuple[Space, tuple[int, ...]]:
    if len(job.backends) > 1:
        raise InputError(f"tactics lists one backend at a time. Give --backend once, not {len(job.backends)} times.")
    (name,) = job.backends or ("triton",)
    device = describe_device("cpu") if find_backend(name).device_kind == "cpu" else job.gpu or find_live_gpu()[0]
    plan = plan_tuning(job, device, None)
    backend = plan.backends[name]
    if backend.unsupported:
        raise InputError(f"{name} {backend.unsupported}. Choose another --backend, --gpu or --precision.")
    if not backend.largest.buckets:
        raise MoeAutotuneError(f"Not even one token fits the budget ({plan.budget.explanation}).")
    return backend.space, backend.largest.buckets


def _compile(space: Space, listing: Listing) -> Builds:
    if not space.compiles:
        raise InputError(f"{space.name} has no kernels that can be compiled ahead. Leave out --compile.")
    if reason := space.unavailable(installed_versions()):
        raise MoeAutotuneError(f"{space.name} {reason}.")
    from moe_autotune.cli.progress import shown_progress
    from moe_autotune.measure.trial import Failure, WorkerError
    from moe_autotune.workers.cluster import compiling_slot
    from moe_autotune.workers.compile_pool import CompilePool

    builds: Builds = {}
    with contextlib.closing(CompilePool(space, compiling_slot(), limit_s=600)) as pool, shown_progress() as progress:
        for tokens, offered in listing.items():
            progress.expect(len(offered))
            pool.request(offered, tokens)
        for tokens, offered in listing.items():
            progress.status(f"compiling for {format_tokens(tokens)}")
            for tactic in offered:
                try:
                    builds[tactic, tokens] = pool.result(tactic, tokens)
                except WorkerError as error:
                    if error.failure is Failure.UNAVAILABLE:
                        raise
                    builds[tactic, tokens] = str(error)
                progress.advance(1, measured=True)
    return builds


def _record(tactic: Tactic, build: Compiled | str | None) -> dict[str, Any]:
    if isinstance(build, str):
        return {"params": tactic.params, "compiled": None, "error": build}
    return {"params": tactic.params, "compiled": build}
