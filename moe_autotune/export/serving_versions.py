"""The libraries that `verify` holds results to: those installed here, unless the server plainly runs elsewhere."""

from moe_autotune.core.versions import OUR_KERNELS, installed_versions
from moe_autotune.export.stored import Stored
from moe_autotune.planning.job import Job


def serving_versions(stored: Stored, job: Job | None) -> tuple[dict[str, str], list[str]]:
    """The versions, and what to say of those that could not be checked."""
    here = installed_versions()
    if job is None or job.launch is None:
        return here, []
    engine, release = job.engine, job.deployment.release
    is_named = release.source in ("flag", "image")
    is_here = engine.name in here and (not is_named or _public(here[engine.name]) == _public(release.version))
    if is_here or not (is_named or job.launch.mounts is not None):
        return here, []
    tuned = stored.tuned_versions
    versions = tuned | {name: here[name] for name in OUR_KERNELS}
    if is_named and _public(tuned.get(engine.name, "")) != _public(release.version):
        versions[engine.name] = release.version
    checked = f"only {engine.title}'s release was checked" if is_named else "no library's release was checked"
    notes = [f"This is not the serving image, so {checked}. Run verify there to check them all."]
    if ours := [name for name in job.variables if name.startswith("MOE_AUTOTUNE_")]:
        notes.append(f"{ours[0]} does nothing unless moe-autotune is installed in that image, which was not checked.")
    return versions, notes


def _public(version: str) -> str:
    """Without the label of its build, such as +cu130, which an image's tag does not give."""
    return version.partition("+")[0]
