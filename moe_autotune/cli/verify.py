"""`moe-autotune verify`."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from moe_autotune.cli.job_options import JobCommand
from moe_autotune.cli.output import json_option, print_json
from moe_autotune.cli.visible_gpu import visible_gpu
from moe_autotune.engines.catalog import DEFAULT_ENGINE, ENGINES
from moe_autotune.export.delivery import server_environment
from moe_autotune.export.log_evidence import LogEvidence
from moe_autotune.export.serving_versions import serving_versions
from moe_autotune.export.stored import Stored
from moe_autotune.export.verification import Verifier
from moe_autotune.planning.job import Job
from moe_autotune.readers.gpus import read_gpu
from moe_autotune.readers.settings import parse_backends

_LABEL_WIDTH = 11


@click.command(cls=JobCommand, needs_job=False)
@click.argument("path", metavar="CACHE_OR_EXPORT", type=click.Path(path_type=Path))
@click.option("--gpu", metavar="NAME", help="The GPU that will serve. By default the job's, or else the visible one.")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Repeatable. By default the one that --moe-backend names, or else all that were tuned.",
)
@click.option("--allow-untuned-sizes", is_flag=True, help="Only mention reachable batches above the top bucket.")
@json_option
def verify(
    job_for: Callable[[str], Job] | None,
    path: Path,
    gpu: str | None,
    backends: tuple[str, ...],
    allow_untuned_sizes: bool,
    as_json: bool,
) -> None:
    """Check results before a deployment relies on them. Run it in the serving image.

    Exits 1, with reasons, if they are stale, damaged, for another shape or colliding, if they leave a rank or a
    batch size within the cap uncovered, or if the server would not read them. Given a server's log, it says
    whether that server loaded them, and can run anywhere.
    """
    stored = Stored.load(path)
    job = job_for(ENGINES.get(stored.engine or "", DEFAULT_ENGINE).name) if job_for else None
    evidence = LogEvidence(stored, job, job.logged.log) if job and job.logged else None
    device = read_gpu(gpu, Path()) if gpu else job and job.gpu
    # A logged server ran elsewhere, so this machine's libraries, GPU and variables say nothing of it.
    versions, unchecked = (evidence.versions(), []) if evidence else serving_versions(stored, job)
    verifier = Verifier(
        stored=stored,
        versions=versions,
        job=job,
        gpu=device or (None if evidence or unchecked else visible_gpu(stored.caches)),
        backends=parse_backends(backends, "--backend") or (job.backends if job else ()),
        variables={} if evidence else server_environment(job, os.environ),
    )
    found = [*verifier.failures(), *(evidence.failures() if evidence else ())]
    loaded = evidence.loaded() if evidence else []
    failures = [failure for failure in found if not (allow_untuned_sizes and failure.kind == "size")]
    notes = [*unchecked, *verifier.notes(), *(failure.reason for failure in found if failure not in failures)]
    covered = verifier.covered()
    if as_json:
        valid = [{"backend": c.backend, "problem": c.problem, "top_bucket": c.top_tokens} for c in covered]
        print_json({"ok": not failures, "failures": failures, "valid": valid, "loaded": loaded, "notes": notes})
    else:
        rows = [("valid", f"{c.backend} to {c.top_tokens:,} tokens: {c.problem}") for c in covered]
        rows += [("loaded", text) for text in loaded]
        rows += [("note", text) for text in notes]
        rows += [(failure.kind.upper(), failure.reason) for failure in failures]
        for label, text in rows:
            click.echo(label.ljust(_LABEL_WIDTH) + text.replace("\n", "\n" + " " * _LABEL_WIDTH))
        click.echo("Verification failed." if failures else "Verification passed.")
    if failures:
        raise SystemExit(1)
