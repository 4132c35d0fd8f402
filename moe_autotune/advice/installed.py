"""Whether the engine that a run would measure is the release that its job is for."""

from moe_autotune.backends import find_backend
from moe_autotune.core.errors import InputError
from moe_autotune.core.versions import release as numbers_of
from moe_autotune.planning.job import Job
from moe_autotune.workers.cluster import Cluster

_FIRST_TAGGED = (0, 2)  # a build from source that finds no tag calls itself 0.0 or 0.1, whatever its age
# How a job comes to name its release, and what to do if the installed one is the one that will serve.
_NAMED_BY = {
    "flag": ("--engine-version names", "leave out --engine-version"),
    "log": ("The log is from", "give the serve command in the log's place"),
    "image": ("The image's tag names", "add --engine-version {installed}"),
}


def for_installed_release(job: Job, cluster: Cluster) -> Job:
    """The job, with the release of the workers' engine if it names none. Raises `InputError` if it cannot be tuned."""
    engine, release = job.engine, job.deployment.release
    is_named = release.source in _NAMED_BY
    if is_named and (refusal := engine.tuning_refusal(release)):
        raise InputError(refusal)
    version = cluster.environment.versions.get(engine.name)
    if version is None or numbers_of(version) < _FIRST_TAGGED or not _runs_engine(job, cluster):
        return job
    # The workers of a Ray cluster may have another release than this process.
    installed = engine.releases.named(version, "installed")
    if not is_named:
        if refusal := engine.tuning_refusal(installed):
            raise InputError(refusal)
        return job.deployed(release=installed)
    # A dry run for a preset GPU has no workers, and measures nothing here.
    if cluster.slots and numbers_of(version) != numbers_of(release.version):
        naming, remedy = _NAMED_BY[release.source]
        raise InputError(
            f"{naming} {engine.title} {release.version}, but {version} is installed here, and its timings would not "
            "hold for another release.",
            f"Run tune where {release.version} is installed, such as in the serving image. "
            f"If {version} is what will serve, {remedy.format(installed=installed.version)}.",
        )
    return job


def _runs_engine(job: Job, cluster: Cluster) -> bool:
    """Our own kernels and FlashInfer's are also tuned for `TunedMoE`, whichever engine lies beside them."""
    if not cluster.environment.device.is_gpu:
        return False
    return not job.backends or any(job.engine.name in find_backend(name).depends_on for name in job.backends)
