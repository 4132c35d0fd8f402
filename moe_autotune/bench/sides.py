"""What a benchmark sets against the user's server."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.advice.command import with_plugin_list
from moe_autotune.advice.record import ADVICE_SUFFIX, Advice, Row, Status
from moe_autotune.bench.record import Side, Subject
from moe_autotune.core.device import Device
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.planning.choice.comparable import obstacle_to_comparing
from moe_autotune.planning.choice.switching import objection_to_switch
from moe_autotune.planning.job import Job
from moe_autotune.server.change import Change
from moe_autotune.server.kernel import Kernel

_AS_IT_IS = Side(label="as it is")


@dataclass(frozen=True, kw_only=True)
class Contest:
    subject: Subject
    sides: tuple[Side, ...]  # the baseline first
    advice: Advice | None = None
    notes: tuple[str, ...] = ()


def choose_contest(
    job: Job, given: Mapping[str, str], device: Device, folder: Path, subject: Subject | None
) -> Contest:
    """By default the advice, else the workspace's bound, else kernels that `tune` cannot time.

    `given` are the variables that the server has already.
    """
    advice = _find_advice(job, device, folder) if subject in (None, Subject.ADVICE) else None
    if advice and (row := tested_row(advice)):
        advised = _advised_side(job, given, device, folder, advice, row)
        return Contest(subject=Subject.ADVICE, sides=(_AS_IT_IS, advised), advice=advice)
    bound = given.get(WORKSPACE_VARIABLE, "").strip()
    if subject is Subject.WORKSPACE or (subject is None and bound):
        return _workspace_contest(job, bound or "auto")
    is_untimed = obstacle_to_comparing(job, device) and not job.deployment.enable_deterministic_inference
    if subject is Subject.KERNELS or (subject is None and is_untimed):
        return _kernels_contest(job, device)
    otherwise = "To start the server with each kernel that it accepts, add --compare kernels."
    if advice:
        raise InputError(f"The advice in {folder} is to change nothing, so there is nothing to compare.", otherwise)
    raise InputError(
        f"{folder} holds no advice for this {job.engine.title} server on {device.name}.",
        f"Run `moe-autotune tune -o {folder}` with the same serve command first. {otherwise}",
    )


def tested_row(advice: Advice) -> Row | None:
    """Advice that was withdrawn can be measured again."""
    return advice.advised or next((row for row in advice.kernels if row.status is Status.WITHDRAWN), None)


def _find_advice(job: Job, device: Device, folder: Path) -> Advice | None:
    """By what it holds: its name follows torch's view of the GPU, and we load no torch."""
    wanted = job.engine.title, job.problems(device)[0], device.name
    for path in sorted(folder.glob(f"[!.]*{ADVICE_SUFFIX}")) if exists(folder) else ():
        advice = Advice.load(path)
        if (advice.engine, advice.problem, advice.measured_with.device.name) == wanted:
            return advice
    return None


def _advised_side(job: Job, given: Mapping[str, str], device: Device, folder: Path, advice: Advice, row: Row) -> Side:
    variables = {name: _relocated(value, advice, folder) for name, value in row.environment.items()}
    variables.pop(job.engine.plugins_variable, None)  # the list is this command's, which may not be the one tuned
    kernel = job.kernel(device)
    folders = {name: value for name, value in variables.items() if Path(value).is_absolute()}
    loads_them = [name for name, value in folders.items() if given.get(name) and os.path.realpath(given[name]) == value]
    if loads_them or (not variables and isinstance(kernel, Kernel) and kernel.name == row.kernel):
        raise InputError(
            f"This server already has the advised {' and '.join(loads_them) or 'kernel'}, so there is no baseline.",
            "Give the command as it was before the advice, in a shell without the advised variables.",
        )
    for path in folders.values():
        if not exists(Path(path)):
            raise InputError(f"The advised server needs {path}, which is gone.", "Run `moe-autotune tune` again.")
    variables = dict(with_plugin_list(job, Change(variables=variables)).variables)
    return Side(label=row.label, flags=row.flags, environment=variables, kernel=row.kernel)


def _relocated(value: str, advice: Advice, folder: Path) -> str:
    """The folder may have been moved, or mounted elsewhere, since it was tuned."""
    if advice.export and Path(value).is_relative_to(tuned_in := Path(advice.export).parent):
        return os.path.realpath(folder / Path(value).relative_to(tuned_in))
    return value


def _workspace_contest(job: Job, bound: str) -> Contest:
    variables = with_plugin_list(job, Change(variables={WORKSPACE_VARIABLE: bound})).variables
    unbounded = Side(label="unbounded", environment={WORKSPACE_VARIABLE: ""})
    bounded = Side(label=f"{WORKSPACE_VARIABLE}={bound}", environment=variables)
    return Contest(subject=Subject.WORKSPACE, sides=(unbounded, bounded))


def _kernels_contest(job: Job, device: Device) -> Contest:
    choice = job.kernels(device)
    if choice.chosen is None:
        raise InputError(f"The server would not start. {choice.refusal}")
    if not choice.alternatives:
        raise InputError(
            f"{job.engine.title} accepts no kernel but {choice.chosen.name} for this server, so there is nothing to "
            "compare."
        )
    sides, notes = [_AS_IT_IS], []
    for kernel in choice.alternatives:
        change = job.engine.naming(kernel.name)
        sides.append(Side(label=kernel.name, flags=change.flag_words, kernel=kernel.name))
        if objection := objection_to_switch(job, job.changed(change), device):
            notes.append(f"Against {kernel.name}: {objection}.")
    return Contest(subject=Subject.KERNELS, sides=tuple(sides), notes=tuple(notes))
