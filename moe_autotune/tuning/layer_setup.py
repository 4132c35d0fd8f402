"""From a job to the engine's layer that it would run."""

import hashlib
import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.engines.layer.space import LayerSpace
from moe_autotune.planning.job import Job
from moe_autotune.readers.job import read_job
from moe_autotune.readers.launch.privacy import is_kept_variable
from moe_autotune.server.kernel import AUTO, Kernel

# A serve command may name its container's folders, and an allocator that is set up for a whole model.
_PLACE_ENDINGS = ("_DIR", "_ROOT", "_PATH", "_BASE", "_HOME")
_MOST_FILES = 5000  # of a folder that a variable names


def layer_space(job: Job, kernel: str, problem: Problem, device: Device) -> LayerSpace:
    """The job's layer under that value of the kernel flag, or without the flag if the job's own kernel is that."""
    own = job.kernel(device)
    if not (isinstance(own, Kernel) and own.name == kernel):
        job = job.deployed(moe_backend=kernel)
    return LayerSpace(problem, device, job.engine.name, kernel, server_setup(job, device))


def accepted_layers(engine: str, problem: Problem, device: Device) -> list[LayerSpace]:
    """For a layer that no job describes: the engine's default kernel, then each other one that it accepts."""
    job = _job_for(engine, problem)
    choice = job.kernels(device)
    names = [kernel.name for kernel in (choice.chosen, *choice.alternatives) if kernel]
    return [layer_space(job, name, problem, device) for name in names if name in job.engine.layer.kernels]


def _job_for(engine: str, problem: Problem) -> Job:
    settings = {name: getattr(problem, name) for name in ("num_experts", "top_k", "hidden_size")}
    settings |= {"engine": engine, "precision": problem.precision.value, "tp": problem.tp_size * problem.ep_size}
    settings["intermediate_size"] = problem.intermediate_size * problem.tp_size
    settings["ep_size"] = problem.ep_size
    job = read_job(settings, Path())
    form = {name: getattr(problem, name) for name in ("activation", "has_bias", "per_channel")}
    return replace(job, model=replace(job.model, **form))


def server_setup(job: Job, device: Device) -> ServerSetup:
    model, deployment = job.model, job.deployment
    kernel = job.kernel(device)
    variables = _steering_variables(job)
    setup = ServerSetup(
        engine_picks=deployment.moe_backend == AUTO,
        expected_class=kernel.experts_class if isinstance(kernel, Kernel) else "",
        method=model.checkpoint.method,
        weights_only=model.checkpoint.weights_only,
        has_zero_points=model.checkpoint.has_zero_points,
        has_dynamic_inputs=model.checkpoint.dynamic_inputs,
        family=model.family,
        router=model.router.name.lower(),
        batch_limit=job.tokens(device).batch_limit,
        has_graphs=deployment.has_graphs,
        variables=tuple(sorted(variables.items())),
        files_digest=_files_digest(variables, job.engine.tables.folder_variable),
    )
    setup = job.engine.complete_setup(setup, deployment, model, kernel, device)
    return setup if deployment.enable_flashinfer_autotune else replace(setup, startup_tuned_tokens=0)


def _steering_variables(job: Job) -> dict[str, str]:
    """The serve command's, over those of this shell, from which it would be run."""
    inherited = {name: value for name, value in os.environ.items() if is_kept_variable(name, value)}
    return {
        name: value
        for name, value in {**inherited, **job.variables}.items()
        if name == job.engine.tables.folder_variable or not (name.endswith(_PLACE_ENDINGS) or "ALLOC_CONF" in name)
    }


def _files_digest(variables: Mapping[str, str], table_variable: str) -> str:
    """So that a timing is not reused once the tables behind it have changed."""
    named = {value for name, value in variables.items() if name == table_variable or name.startswith("MOE_AUTOTUNE_")}
    digest = hashlib.sha256()
    for place in sorted(filter(os.path.exists, named)):
        paths = Path(place).rglob("*.json") if os.path.isdir(place) else [Path(place)]  # noqa: PTH112 - it never raises
        for path in sorted(itertools.islice(paths, _MOST_FILES)):
            if path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:12] if named else ""
