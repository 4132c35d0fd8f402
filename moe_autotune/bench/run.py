"""A whole benchmark, from a job to its files."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from moe_autotune.advice.command import stored_command
from moe_autotune.advice.record import Advice
from moe_autotune.bench import report
from moe_autotune.bench.commands import ServerCommand, runnable_command
from moe_autotune.bench.loads import Sizes, choose_loads
from moe_autotune.bench.record import Result, Subject
from moe_autotune.bench.rounds import cold_sides, resumed, run_rounds
from moe_autotune.bench.server import BudgetSpentError, Turns
from moe_autotune.bench.settling import settle
from moe_autotune.bench.sides import choose_contest
from moe_autotune.bench.store import SUFFIX, load_result, save_result
from moe_autotune.cache.folder import shape_stem
from moe_autotune.core.device import Device
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError, MoeAutotuneError, UnavailableError
from moe_autotune.core.files import exists, keep_copy, write_atomically
from moe_autotune.core.records import digest
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.bench import Obstacle
from moe_autotune.export.provenance import PROVENANCE_NAME, content_digest
from moe_autotune.planning.job import Job
from moe_autotune.readers.gpus import find_live_gpu
from moe_autotune.readers.launch.privacy import is_kept_variable
from moe_autotune.readers.nvml import query_gpu
from moe_autotune.report.page import page

_IDLE_SHARE = 0.95  # of a GPU's memory, free
_BUSY = "Another program held memory on a GPU, and may have disturbed the timings."


@dataclass(frozen=True)
class Benchmark:
    """One that is ready to run."""

    job: Job
    command: ServerCommand
    advice: Advice | None  # if that is what it tests
    result: Result  # with the rounds that earlier runs finished
    path: Path  # of that result
    is_fresh: bool


def prepare(
    job: Job, folder: Path, sizes: Sizes, *, subject: Subject | None, rounds: int, is_fresh: bool, is_dry: bool
) -> Benchmark:
    """Writes nothing. A dry run needs no engine, and with --gpu no GPU."""
    command = runnable_command(job)
    if is_dry:
        device, warnings = job.gpu or find_live_gpu()[0], list[str]()
    else:
        device, warnings = _find_device(job, command.variables.get("CUDA_VISIBLE_DEVICES"))
    loads = choose_loads(job.deployment.limits(job.model, device), sizes)
    contest = choose_contest(job, command.variables, device, folder, subject)
    result = Result(
        subject=contest.subject,
        engine=job.engine.title,
        model=job.model.name,
        command=stored_command(command.launch) or "",
        measured_with=Environment(device, installed_versions()),
        loads=loads,
        sides=contest.sides,
        rounds_wanted=rounds,
        notes=contest.notes,
    )
    name = f"{job.engine.name}-{shape_stem(job.problems(device)[0], device)}-{_identity(command, result)}"
    path = folder / (name + SUFFIX)
    if exists(path) and not is_fresh:
        result = resumed(replace(load_result(path), rounds_wanted=rounds))
    result = replace(result, notes=tuple(dict.fromkeys([*result.notes, *warnings])))
    return Benchmark(job, command, contest.advice, result, path, is_fresh)


def run(benchmark: Benchmark, *, step_timeout_s: float, budget_s: float, note: Callable[[str], object]) -> Result:
    """Every file is written after each round, so that no way of stopping can lose one."""
    result, path = benchmark.result, benchmark.path
    if result.rounds:
        note(f"Rounds kept from an earlier run: {len(result.rounds)}. --fresh would start again.")
    if any(side.has_crashed for side in result.sides):
        note("A server that crashed in an earlier run is not started again. --fresh would do so.")
    if benchmark.is_fresh and exists(path):
        keep_copy(path)
        path.unlink()
    write_atomically(probe := path.with_suffix(".tmp"), "")  # or a bad folder would cost a round
    probe.unlink()
    with TemporaryDirectory(prefix="moe-autotune-bench-", ignore_cleanup_errors=True) as scratch:
        turns = Turns(
            command=benchmark.command,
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
                _keep(result, path)
        except BudgetSpentError:
            if not result.rounds:
                raise MoeAutotuneError("The time budget ended before the first round. Raise --time-budget.") from None
            note("The time budget is spent. Finished rounds are kept, and the same command resumes.")
        finally:  # not after each round, since one of many early looks would be slower by chance
            name = path.name.removesuffix(SUFFIX)
            if benchmark.advice and settle(benchmark.advice, result, benchmark.job, path.parent, name):
                note("This benchmark no longer speaks against the advice. Tune again to get it back.")
    _keep(result, path)
    return result


def _keep(result: Result, path: Path) -> None:
    save_result(result, path)
    write_atomically(path.with_suffix(".html"), page("Whole servers", report.result_parts(result)))
    write_atomically(path.with_suffix(".md"), report.markdown(result))


def _find_device(job: Job, listed: str | None) -> tuple[Device, list[str]]:
    """The GPU that the servers would start on, and what to note of it. Refuses where they could not.

    `listed` is their CUDA_VISIBLE_DEVICES.
    """
    engine, needed = job.engine, job.deployment.num_gpus
    if (release := engine.releases.installed()) is None:
        raise InputError(f"{engine.title} is not installed here.", "Run bench in the environment or image that serves.")
    if refusal := engine.tuning_refusal(release):
        raise InputError(refusal, "bench needs such a release too.")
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
            f"The server needs {needed} GPUs, and {len(found)} are visible here. Perhaps {Obstacle.SEVERAL_NODES}.",
            "Give a command that fits this machine.",
        )
    is_busy = any(free_bytes < _IDLE_SHARE * device.memory_bytes for device, free_bytes in found)
    return found[0][0], [_BUSY] if is_busy else []


def _identity(command: ServerCommand, result: Result) -> str:
    """Values that we do not read may change the speed too. They enter only this short digest."""
    launch = command.launch
    steering = {name: value for name, value in os.environ.items() if is_kept_variable(name, value)}
    exports = [Path(value, PROVENANCE_NAME) for side in result.sides for value in side.environment.values()]
    return digest(
        [launch.prefix, launch.setup, launch.variables, [each.words for each in launch.arguments], steering],
        [each.words for each in command.configured],
        [content_digest(path) for path in exports if path.is_absolute() and exists(path)],
        [result.measured_with, result.loads, result.sides],
    )
