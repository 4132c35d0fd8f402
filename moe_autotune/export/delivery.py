"""Whether a server's variables make it read an export."""

import os
import string
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from moe_autotune.core.files import exists
from moe_autotune.core.values import key_name
from moe_autotune.export.config_map import MOUNT_PATH, ConfigMap
from moe_autotune.export.exporter import Exporter
from moe_autotune.export.stored import Stored
from moe_autotune.planning.job import Job
from moe_autotune.planning.launch import ConfigMapVolume
from moe_autotune.planning.plugins import left_out, way_to_load
from moe_autotune.readers.launch.serve_command import Site

_OFF = ("", "0", "false", "no", "off")


def server_environment(job: Job | None, shell: Mapping[str, str]) -> dict[str, str]:
    """The serve command's variables, over those of its shell that reach the server. Few reach a container."""
    inherited = job.launch.inherited if job and job.launch else None
    reaching = {name: value for name, value in shell.items() if inherited is None or name in inherited}
    filling = {**shell, "PWD": str(Path.cwd())}
    given = job.variables if job else {}
    return reaching | {name: string.Template(value).safe_substitute(filling) for name, value in given.items()}


def undelivered(exporter: Exporter, stored: Stored, variables: Mapping[str, str], job: Job) -> Iterator[str]:
    """Why the server would certainly not read the exporter's files."""
    for name in exporter.ignored_under:
        if name.startswith("--") and getattr(job.deployment, key_name(name), False):
            yield f"With {name}, the engine ignores the {exporter.name} export. Leave it out."
        if variables.get(name, "").strip().lower() not in _OFF:
            yield f"With {name}={variables[name]}, the engine ignores the {exporter.name} export. Unset it."
    if (variable := exporter.folder_variable) is None:
        return
    hides_tables = job.engine.tables.hides_bundled and variable == job.engine.tables.folder_variable
    if hides_tables and job.deployment.has_draft and stored.export and stored.export.is_trimmed:
        yield f"{variable} would hide the draft model's tables, which this folder lacks. Tune with the draft model."
    if reason := why_ignored(variable, variables, job):
        yield f"The server would not read the {exporter.name} export, because {reason}"
    value, folder = variables.get(variable, "").strip(), _named_folder(variable, variables, job)
    export_path = os.path.realpath(stored.path)
    if job.launch and not value:
        fix = "the folder's path in the container" if job.launch.mounts is not None else export_path
        yield f"The server gets no {variable}, so it would not read the {exporter.name} export. Set it to {fix}."
    elif volumes := _config_maps_at(value, job):
        if fault := ConfigMap(stored.served_files).fault(value, volumes):
            yield fault
    elif value == MOUNT_PATH and not folder:
        yield f"{variable} is {value}, where only a patch mounts a folder, and none is mounted. Apply the whole patch."
    elif folder and not stored.is_in(folder):
        yield f"{variable} names {folder}, which is neither this export nor a copy of it. The export is {export_path}."


def why_ignored(variable: str, variables: Mapping[str, str], job: Job) -> str | None:
    """Why our plugin would not be there to act on the variable, to follow "because", and the fix."""
    reason = left_out(job.engine, job.deployment.release, variables, variable)
    return reason and f"{reason}. {way_to_load(job.engine, job.deployment.release)}"


def unconfirmed(exporter: Exporter, stored: Stored, variables: Mapping[str, str], job: Job) -> str | None:
    """What to say where nothing shows whether the server will read them."""
    variable = exporter.folder_variable
    if variable is None or job.logged or _named_folder(variable, variables, job):
        return None
    value = variables.get(variable, "").strip()
    if volumes := _config_maps_at(value, job):
        return ConfigMap(stored.served_files).doubt(volumes)
    wanted = f"the server reads the {exporter.name} export only if it is {os.path.realpath(stored.path)}"
    if "$" in value:
        return f"{variable} depends on a variable that is not set here, and {wanted}."
    if value:
        return f"{variable} is {value}, which only the container has. Run verify there to check that folder too."
    return None if job.launch else f"Neither the arguments nor this environment sets {variable}, and {wanted}."


def _named_folder(variable: str, variables: Mapping[str, str], job: Job) -> Path | None:
    """As we can reach it. None if it is not named, or cannot be seen from here."""
    value = variables.get(variable, "").strip()
    if not value or "$" in value:
        return None
    folder = Path(os.path.expanduser(value))  # noqa: PTH111 - unlike Path.expanduser, it never raises
    if job.launch is None or job.launch.mounts is None:
        return folder
    mounted = Site(mounts=job.launch.mounts).host_path(value)
    return next((each for each in (mounted, folder) if each and exists(each)), mounted)


def _config_maps_at(folder: str, job: Job) -> dict[str, ConfigMapVolume]:
    """Those that are mounted at that folder, above it or within it."""
    path, volumes = PurePosixPath(folder), job.launch.config_maps if job.launch else {}
    return {at: each for at, each in volumes.items() if path.is_relative_to(at) or path in PurePosixPath(at).parents}
