"""`plan` and `tune` for Python. The commands of those names call what is here.

Every import that takes time is inside a function, so that `import moe_autotune` stays quick.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_autotune.cache import TacticCache
from moe_autotune.core.errors import InputError
from moe_autotune.core.requirements import require

if TYPE_CHECKING:
    from moe_autotune.advice.record import Advice
    from moe_autotune.planning.job import Job
    from moe_autotune.planning.plan import ServerPlan
    from moe_autotune.planning.what_if.remedies import Remedy
    from moe_autotune.tuning.progress import Progress
    from moe_autotune.tuning.tuner import Outcome
    from moe_autotune.workers.cluster import Cluster

Model = str | os.PathLike[str] | Mapping[str, Any] | None
_TUNING_KEYS = ("effort", "time_budget", "trial_timeout", "routing", "seed", "deny", "sizes", "allow_varying")


@dataclass(frozen=True, repr=False)
class PlanResult:
    """What `plan` found. Only `verdict`, `to_dict` and `str` are public."""

    plan: "ServerPlan"
    remedies: "list[Remedy]"
    versions: Mapping[str, str]  # of the installed libraries

    @property
    def verdict(self) -> str:
        return self.plan.verdict.value

    def to_dict(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        from moe_autotune.planning.notes import find_notes
        from moe_autotune.report.plan_record import plan_record

        return plan_record(self.plan, self.remedies, find_notes(self.plan, self.versions))

    def screen(self, width: int = 110, *, details: bool = False) -> str:
        """What `plan` prints, in colour."""
        from moe_autotune.planning.notes import find_notes
        from moe_autotune.report.plan_screen import plan_screen

        notes = find_notes(self.plan, self.versions, is_brief=not details)
        return plan_screen(self.plan, self.remedies, notes, width, details=details)

    def __str__(self) -> str:
        import click

        return click.unstyle(self.screen())


class TuneResult(list[TacticCache]):
    """The caches that `tune` wrote, with its advice on what to serve with, or else why there is none."""

    advice: "Advice | None" = None
    no_advice: str | None = None


def plan(model: Model = None, **settings: Any) -> PlanResult:
    """Say whether a deployment will start. Keywords are a job file's keys. It needs no GPU, and loads no torch."""
    return plan_job(_read_job(model, settings))


def tune(
    model: Model = None,
    *,
    output: str | os.PathLike[str] = "tuned",
    device: str | None = None,
    ray_address: str | None = None,
    fresh: bool = False,
    **settings: Any,
) -> TuneResult:
    """Tune a deployment's MoE layer, and return the caches written into `output`. The same call resumes.

    Other keywords are a job file's keys, or `effort`, `time_budget`, `trial_timeout`, `routing`, `seed`, `deny`,
    `sizes` and `allow_varying`.
    """
    require("torch", "filelock")
    from moe_autotune.tuning.progress import Progress

    options = {key: _plain(settings.pop(key)) for key in _TUNING_KEYS if key in settings}
    job = _read_job(model, settings)
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"device is {device!r:.60}; it must be 'cpu', 'cuda' or None.")
    progress = Progress()
    with open_cluster(device, ray_address, progress.note) as cluster:
        _, result = tune_job(job, options, cluster, Path(output), progress, fresh=fresh)
    return result


def plan_job(job: "Job") -> PlanResult:
    from moe_autotune.core.versions import installed_versions
    from moe_autotune.planning.logged.plan import plan_with_log
    from moe_autotune.planning.logged.remedies import remedies_for
    from moe_autotune.readers.gpus import find_live_gpu

    if job.logged and not job.gpu:
        raise job.logged.gpu_wanted()
    device, free_bytes = (job.gpu, None) if job.gpu else find_live_gpu()
    made = plan_with_log(job, device, free_bytes)
    return PlanResult(made, remedies_for(made), installed_versions())


def tune_job(
    job: "Job", options: Mapping[str, Any], cluster: "Cluster", folder: Path, progress: "Progress", *, fresh: bool
) -> "tuple[Outcome, TuneResult]":
    """Raises `MoeAutotuneError` if some rank's problem got no results."""
    from moe_autotune.advice.agenda import make_agenda
    from moe_autotune.advice.comparison import Comparison
    from moe_autotune.advice.folder import save_advice
    from moe_autotune.tuning.tuner import Outcome, Tuner

    agenda = make_agenda(job, options, cluster, progress.note)
    tuner = Tuner(cluster, folder, progress, fresh=fresh)
    outcome, result = Outcome(), TuneResult()
    if agenda.lineup:
        result.advice = Comparison(agenda, tuner, outcome).run()
    else:
        result.no_advice = agenda.no_advice
        tuner.run(agenda.tasks.tasks, agenda.settings, outcome)
    agenda.require_results(outcome)
    result += outcome.caches.values()
    if result.advice:
        progress.note(f"Wrote {save_advice(result.advice, result, folder)}")
    return outcome, result


@contextlib.contextmanager
def open_cluster(device: str | None, ray_address: str | None, note: Callable[[str], object]) -> Iterator["Cluster"]:
    """The devices to measure on. Imports torch."""
    require("torch", "filelock")
    import torch

    from moe_autotune.workers.cluster import local_cluster
    from moe_autotune.workers.ray_cluster import ray_cluster

    with contextlib.ExitStack() as stack:
        if ray_address is None:
            cluster = local_cluster(device)
        else:
            cluster = stack.enter_context(ray_cluster(ray_address, device))
        if cluster.environment.device.is_gpu:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # search's small sums; the cores are for the compilers
        for message in cluster.notes:
            note(message)
        yield cluster


def _read_job(model: Model, settings: Mapping[str, Any]) -> "Job":
    from moe_autotune.readers.job import read_job

    settings = {key: _plain(value) for key, value in settings.items()}
    if isinstance(model, str) and _is_command(model):
        settings["server_args"] = model
    elif model is not None:
        settings["model"] = _plain(model)
    return read_job(settings, Path())


def _is_command(text: str) -> bool:
    return len(text.split()) > 1 and not os.path.exists(text)  # noqa: PTH110 - Path.exists raises on a long name


def _plain(value: Any) -> Any:
    """As a job file would give it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return list(value) if isinstance(value, tuple) else value
