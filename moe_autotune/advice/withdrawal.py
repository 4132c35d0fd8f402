"""Taking advice back, because the whole server was the worse for it."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_autotune.advice.command import stored_command
from moe_autotune.advice.folder import save_advice
from moe_autotune.advice.record import Advice, Decision, Row, Status
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem
from moe_autotune.core.environment import Environment
from moe_autotune.core.files import exists
from moe_autotune.export.provenance import PROVENANCE_NAME
from moe_autotune.export.withdrawal import SUFFIX, Withdrawal, why_withdrawn
from moe_autotune.planning.job import Job, all_shares


def heeding_withdrawals(rows: Sequence[Row], job: Job, here: Environment, folder: Path) -> list[Row]:
    """For `tune`, so that it never gives the same advice again."""

    def heeding(row: Row) -> Row:
        if row.status is not Status.FASTER or not row.backend:
            return row
        reason = why_withdrawn(folder, job.engine.name, row.backend, job.problems(here.device)[0], here)
        return replace(row, status=Status.WITHDRAWN, reason=reason) if reason else row

    return list(map(heeding, rows))


def withdraw(advice: Advice, row: Row, job: Job, folder: Path, name: str, reason: str) -> None:
    """Mark the row's results wherever `verify` may be pointed, and rewrite the advice and its page."""
    assert row.backend
    environment = advice.measured_with
    mark = Withdrawal(
        engine=job.engine.name,
        release=environment.versions.get(job.engine.name),
        gpu=environment.device.name,
        backend=row.backend,
        problem=advice.problem,
        reason=reason,
    )
    for path in _mark_paths(folder, name):
        mark.save(path)
    if advice.advised != row:
        return
    why = why_withdrawn(folder, mark.engine, mark.backend, mark.problem, environment) or reason
    withdrawn = replace(row, status=Status.WITHDRAWN, reason=why)
    # All that is optional in the advice says how to follow it.
    defaults: dict[str, Any] = {each.name: None for each in dataclasses.fields(advice) if each.default is None}
    kept = replace(
        replace(advice, **defaults),
        decision=Decision.KEEP,
        summary=f"Change nothing. The advice was {row.label}, but with it the whole server {reason}.",
        command=stored_command(job),
        verify_command=None,
        advised=None,
        kernels=tuple(withdrawn if each == row else each for each in advice.kernels),
        notes=("Tune again for the next best, if there is one. Finished timings are reused.",),
    )
    save_advice(kept, list(_caches(advice, folder)), folder)


def lift_withdrawal(folder: Path, name: str) -> bool:
    """Remove the marks of that name. Whether there were any."""
    paths = list(filter(exists, _mark_paths(folder, name)))
    for path in paths:
        path.unlink()
    return bool(paths)


def _mark_paths(folder: Path, name: str) -> list[Path]:
    exports = [path.parent for path in sorted(folder.glob(f"*/{PROVENANCE_NAME}"))]
    return [each / (name + SUFFIX) for each in (folder, *exports)]


def _caches(advice: Advice, folder: Path) -> Iterator[TacticCache]:
    for problem in all_shares(advice.problem):
        if exists(path := folder / (file_stem(problem, advice.measured_with.device) + CACHE_SUFFIX)):
            yield TacticCache.load(path)
