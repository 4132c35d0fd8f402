"""`moe-autotune bench`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from moe_autotune.bench.loads import Sizes
from moe_autotune.bench.record import Result, Subject
from moe_autotune.cli.cluster_options import sigterm_as_interrupt
from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import console, json_option, note, print_json
from moe_autotune.core.errors import InputError
from moe_autotune.core.values import parse_choice, parse_count, parse_duration
from moe_autotune.engines.catalog import DEFAULT_ENGINE
from moe_autotune.planning.job import Job

_MAX_ROUNDS = 100
_MAX_REQUESTS = 1_000_000


@click.command(cls=JobCommand, needs_job=False, prints_notes=False)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--compare", metavar="NAME", help="advice, workspace or kernels. By default the first that applies.")
@click.option("--concurrency", metavar="LIST", help="Requests at once, such as 1,64: a load for each.")
@click.option("--input-len", metavar="N", help="Tokens in each prompt.")
@click.option("--output-len", metavar="N", help="Tokens in each answer.")
@click.option("--requests", metavar="N", help="In each load; by default 4 for each that runs at once.")
@click.option("--rounds", metavar="N", default="4", help="Starts of each server; 4 by default.")
@click.option("--time-budget", metavar="TIME", help="Stop after this long, such as 2h.")
@click.option("--step-timeout", metavar="TIME", default="1h", help="A start or a load that takes longer has hung; 1h.")
@click.option("--fresh", is_flag=True, help="Start again, instead of keeping finished rounds.")
@click.option("--dry-run", is_flag=True, help="Show the commands and about how long they take.")
@json_option
def bench(job_for: Callable[[str], Job] | None, folder: Path, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Start your server as it is and as advised, in turns, and say whether it got faster.

    FOLDER is the one that `tune` wrote, and gets the result. The serve command follows. With no sizes given, three
    loads cover decode and prefill. Exits 1 if the server is slower or fails, and then withdraws the advice. The same
    command resumes.
    """
    # Here, because every command imports this module to look for misplaced flags.
    from moe_autotune.advice.report import visible
    from moe_autotune.bench import run
    from moe_autotune.bench.dry_run import dry_run_lines, dry_run_record

    if job_for is None:
        raise InputError("No serve command is given.", "Write it as in `moe-autotune bench tuned vllm serve MODEL`.")
    job = job_for(DEFAULT_ENGINE.name)
    subject = Subject(parse_choice(options["compare"], "--compare", Subject)) if options["compare"] else None
    rounds = parse_count(options["rounds"], "--rounds", most=_MAX_ROUNDS)
    budget_s = parse_duration(options["time_budget"], "--time-budget") if options["time_budget"] else math.inf
    step_timeout_s = parse_duration(options["step_timeout"], "--step-timeout")
    sizes = _sizes(options)

    benchmark = run.prepare(
        job, folder, sizes, subject=subject, rounds=rounds, is_fresh=options["fresh"], is_dry=dry_run
    )
    if not dry_run:
        with sigterm_as_interrupt():
            result = run.run(benchmark, step_timeout_s=step_timeout_s, budget_s=budget_s, note=note)
        _report(result, benchmark.path, as_json)
    elif as_json:
        print_json(dry_run_record(benchmark))
    else:
        click.echo(visible("\n".join(dry_run_lines(dry_run_record(benchmark)))))


def _sizes(options: dict[str, Any]) -> Sizes:
    def count(key: str, flag: str, **limits: int) -> int | None:
        return None if options[key] is None else parse_count(options[key], flag, **limits)

    words = [] if options["concurrency"] is None else options["concurrency"].split(",")
    if any(len(word) > 1 and word.startswith("0") for word in words):
        raise InputError("In --concurrency, commas separate the values.", "Write 1024 for one, or 1,24 for two.")
    return Sizes(
        concurrencies=[parse_count(word, "--concurrency", most=_MAX_REQUESTS // 4) for word in words],
        input_tokens=count("input_len", "--input-len"),
        output_tokens=count("output_len", "--output-len"),
        requests=count("requests", "--requests", most=_MAX_REQUESTS),
    )


def _report(result: Result, path: Path, as_json: bool) -> None:
    from moe_autotune.advice.report import print_lines
    from moe_autotune.bench.report import result_lines
    from moe_autotune.bench.store import result_record

    record = result_record(result)
    files = {"file": path, "page": path.with_suffix(".html"), "markdown": path.with_suffix(".md")}
    note(f"Wrote {path}, and beside it a page (.html) and a table for a pull request (.md).\n")
    if as_json:
        print_json({**record, **{key: str(each.absolute()) for key, each in files.items()}})
    else:
        print_lines(console(), result_lines(result))
    if record["verdict"] not in ("faster", "same"):
        raise SystemExit(1)
