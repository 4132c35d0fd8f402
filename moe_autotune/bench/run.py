"""A whole benchmark, from a job to its files."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from moe_autotune.advice.command import stored_command
from moe_autotune.advice.withdrawal import lift_withdrawal, withdraw
from moe_autotune.bench import commands, phrases, report
from moe_autotune.bench.record import Result, Subject
from moe_autotune.bench.rounds import cold_sides, live_sides, resumed, run_rounds
from moe_autotune.bench.server import OutOfTimeError, Turns
from moe_autotune.bench.sides import Contest, choose_contest, tested_row
from moe_autotune.bench.store import SUFFIX, load_result, save_result
from moe_autotune.bench.verdict import LEAST_ROUNDS
from moe_autotune.cache.folder import shape_stem
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError, MoeAutotuneError, UnavailableError
from moe_autotune.core.files import exists, keep_copy, write_atomically
from moe_autotune.core.records import digest
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.bench import SEVERAL_NODES, Load
from moe_autotune.export.provenance import PROVENANCE_NAME, content_digest
from moe_autotune.planning.job import Job
from moe_autotune.readers.gpus import find_live_gpu
from moe_autotune.readers.launch.privacy import is_kept_variable
from moe_autotune.readers.nvml import query_gpu
from moe_autotune.report.page import page

Note = Callable[[str], object]
_IDLE_SHARE = 0.95  # of a GPU's memory, free


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One that is ready to run."""

    job: Job
    contest: Contest
    result: Result  # with the rounds that earlier runs finished
    folder: Path
    name: str  # of its files
    is_fresh: bool

    @property
    def path(self) -> Path:
        return self.folder / (self.name + SUFFIX)


def find_device(job: Job) -> tuple[Device, tuple[str, ...]]:
    """The GPU that the servers would start on, and what to note of it. Refuses where they could not."""
    engine, needed = job.engine, job.deployment.num_gpus
    if (release := engine.releases.installed()) is None:
        raise InputError(f"{engine.title} is not installed here.", "Run bench in the environment or image that serves.")
    if refusal := engine.tuning_refusal(release):
        raise InputError(refusal, "bench needs such a release too.")
    listed = commands.variables_of(job).get("CUDA_VISIBLE_DEVICES")
    entries = [each.strip() for each in listed.split(",")] if listed is not None else list(map(str, range(needed)))
    found = []
    try:
        for entry in entries[:needed]:
            found.append(query_gpu(entry))
    except UnavailableError as error:
        if not found:
            raise InputError(
                f"There is no GPU to start the server on: {error}.", "Run bench where it serves."
            ) from None
    if len(found) < needed:
        raise InputError(
            f"The server needs {needed} GPUs, and {len(found)} are visible here. Perhaps {SEVERAL_NODES}.",
            "Give a command that fits this machine.",
        )
    is_busy = any(free_bytes < _IDLE_SHARE * device.memory_bytes for device, free_bytes in found)
    return found[0][0], ("Another program held memory on a GPU, and may have disturbed the timings.",) * is_busy


def planned_device(job: Job) -> Device:
    """For a dry run."""
    return job.gpu or find_live_gpu()[0]


def prepare(
    job: Job,
    device: Device,
    folder: Path,
    loads: tuple[Load, ...],
    *,
    subject: Subject | None,
    rounds: int,
    fresh: bool,
) -> Benchmark:
    """Writes nothing."""
    contest = choose_contest(job, device, folder, subject)
    result = Result(
        subject=contest.subject,
        engine=job.engine.title,
        model=job.model.name,
        command=stored_command(commands.without_address(job)) or "",
        measured_with=Environment(device, installed_versions()),
        loads=loads,
        sides=contest.sides,
        rounds_wanted=rounds,
        notes=contest.notes,
    )
    name = f"{job.engine.name}-{shape_stem(job.problems(device)[0], device)}-{_identity(job, result)}"
    benchmark = Benchmark(job=job, contest=contest, result=result, folder=folder, name=name, is_fresh=fresh)
    if fresh or not exists(benchmark.path):
        return benchmark
    return replace(benchmark, result=resumed(replace(load_result(benchmark.path), rounds_wanted=rounds)))


def run(benchmark: Benchmark, *, step_timeout_s: float, budget_s: float, note: Note) -> Result:
    """Every file is written after each round, so that no way of stopping can lose one."""
    result = benchmark.result
    if result.rounds:
        note(f"Rounds kept from an earlier run: {len(result.rounds)}. --fresh would start again.")
    if any(side.has_crashed for side in result.sides):
        note("A server that crashed in an earlier run is not started again. --fresh would do so.")
    if benchmark.is_fresh and exists(benchmark.path):
        keep_copy(benchmark.path)
        benchmark.path.unlink()
    write_atomically(probe := benchmark.path.with_suffix(".tmp"), "")  # or a bad folder would cost a round
    probe.unlink()
    with TemporaryDirectory(prefix="moe-autotune-bench-", ignore_cleanup_errors=True) as scratch:
        turns = Turns(
            job=benchmark.job,
            sides=result.sides,
            loads=result.loads,
            folder=Path(scratch),
            step_timeout_s=step_timeout_s,
            end_s=time.monotonic() + budget_s,
            note=note,
            cold_sides=cold_sides(result),
        )
        try:
            for result in run_rounds(benchmark.result, turns.take, note):
                _keep(benchmark, result)
        except OutOfTimeError:
            if not result.rounds:
                raise MoeAutotuneError("The time budget ended before the first round. Raise --time-budget.") from None
            note("The time budget is spent. Finished rounds are kept, and the same command resumes.")
        finally:  # not after each round, since one of many early looks would be slower by chance
            _settle_advice(benchmark, result, note)
    _keep(benchmark, result)
    return result


def _keep(benchmark: Benchmark, result: Result) -> None:
    save_result(result, benchmark.path)
    write_atomically(benchmark.path.with_suffix(".html"), page("Whole servers", report.result_parts(result)))
    write_atomically(benchmark.path.with_suffix(".md"), report.markdown(result))


def _settle_advice(benchmark: Benchmark, result: Result, note: Note) -> None:
    advice = benchmark.contest.advice
    if not (advice and (row := tested_row(advice))):
        return
    if reason := phrases.withdrawal_reason(result):
        withdraw(advice, row, benchmark.job, benchmark.folder, benchmark.name, reason)
        return
    is_cleared = len(result.rounds) >= max(result.rounds_wanted, LEAST_ROUNDS) and len(live_sides(result)) > 1
    if is_cleared and lift_withdrawal(benchmark.folder, benchmark.name):
        note("This benchmark no longer speaks against the advice. Tune again to get it back.")


def _identity(job: Job, result: Result) -> str:
    """Values that we do not read may change the speed too. They enter only this short digest."""
    launch = commands.without_address(job).launch
    assert launch
    steering = {name: value for name, value in os.environ.items() if is_kept_variable(name, value)}
    configs = [Path(each.words[-1].removeprefix("--config=")) for each in launch.arguments if each.key == "config"]
    exports = [Path(value, PROVENANCE_NAME) for side in result.sides for value in side.environment.values()]
    return digest(
        [launch.prefix, launch.setup, launch.variables, [each.words for each in launch.arguments], steering],
        [path.read_bytes().hex() for path in configs if exists(path)],
        [content_digest(path) for path in exports if path.is_absolute() and exists(path)],
        [result.measured_with, result.loads, result.sides],
    )
