"""What a benchmark does to its advice: it takes it back if the whole server was the worse for it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from moe_autotune.advice.command import stored_command
from moe_autotune.advice.folder import save_advice
from moe_autotune.advice.record import Advice, Decision, Status
from moe_autotune.bench.phrases import withdrawal_reason
from moe_autotune.bench.record import Result
from moe_autotune.bench.sides import tested_row
from moe_autotune.bench.verdict import LEAST_ROUNDS
from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import CACHE_SUFFIX, file_stem
from moe_autotune.core.files import exists
from moe_autotune.export.provenance import PROVENANCE_NAME
from moe_autotune.export.withdrawal import SUFFIX, Withdrawal, why_withdrawn
from moe_autotune.planning.job import Job, all_shares


def settle(advice: Advice, result: Result, job: Job, folder: Path, name: str) -> bool:
    """Withdraw the advice, or lift this benchmark's earlier withdrawal of it. Whether it did the latter."""
    if reason := withdrawal_reason(result):
        withdraw(advice, job, folder, name, reason)
        return False
    is_cleared = len(result.rounds) >= max(result.rounds_wanted, LEAST_ROUNDS) and len(result.live_sides) > 1
    marks = list(filter(exists, _mark_paths(folder, name))) if is_cleared else []
    for path in marks:
        path.unlink()
    return bool(marks)


def withdraw(advice: Advice, job: Job, folder: Path, name: str, reason: str) -> None:
    """Mark the tested results wherever `verify` may be pointed, and rewrite the advice and its page."""
    row = tested_row(advice)
    assert row and row.backend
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
    kept = replace(
        advice,
        decision=Decision.KEEP,
        summary=f"Change nothing. The advice was {row.label}, but with it the whole server {reason}.",
        command=stored_command(job.launch),
        whole_command=None,
        shipment=None,
        verify_command=None,
        advised=None,
        kernels=tuple(withdrawn if each == row else each for each in advice.kernels),
        notes=("Tune again for the next best, if there is one. Finished timings are reused.",),
    )
    save_advice(kept, list(_caches(advice, folder)), folder)


def _mark_paths(folder: Path, name: str) -> list[Path]:
    exports = [path.parent for path in sorted(folder.glob(f"*/{PROVENANCE_NAME}"))]
    return [each / (name + SUFFIX) for each in (folder, *exports)]


def _caches(advice: Advice, folder: Path) -> Iterator[TacticCache]:
    for problem in all_shares(advice.problem):
        if exists(path := folder / (file_stem(problem, advice.measured_with.device) + CACHE_SUFFIX)):
            yield TacticCache.load(path)
