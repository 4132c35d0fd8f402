"""The lines of bash that start a side's server, and the client that drives it."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from moe_autotune.advice.command import stored_command, whole_command, with_changed_command
from moe_autotune.bench.record import Side
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.core.values import printable
from moe_autotune.engines.bench import Drive
from moe_autotune.planning.job import Job
from moe_autotune.planning.launch import Argument, Launch
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import local_path
from moe_autotune.readers.launch.command_line import read_arguments
from moe_autotune.readers.launch.quoting import ASSIGNMENT
from moe_autotune.server.change import Change

HOST = "127.0.0.1"

_OVERRULED_FLAGS = r"--(host|port|api-key)( |$)"
# These run the server here, as our descendant, and as our user.
_LOCAL_WRAPPERS = re.compile(r"(\S*/)?(env|exec|time|nohup|nice|numactl|taskset|stdbuf|uv|run|python[\d.]*)|[\d,-]+")
_CACHE_VARIABLES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",  # Triton's own autotuner can keep its choices there
    "FLASHINFER_AUTOTUNE_CACHE_DIR": "flashinfer",
}
_LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
STORE_SUBFOLDER = "autotune"
TUNER_SUBFOLDERS = (STORE_SUBFOLDER, _CACHE_VARIABLES["FLASHINFER_AUTOTUNE_CACHE_DIR"])


def require_runnable(job: Job) -> Launch:
    """Refuse a command that would start anything beyond our reach."""
    launch, title = job.launch, job.engine.title
    if launch is None:
        raise InputError(
            "bench needs the whole serve command, or the script that holds it.",
            f"Give it after the folder, as in `moe-autotune bench tuned {job.engine.name} serve MODEL`.",
        )
    configured = _configured(launch)
    for argument in (*launch.arguments, *configured):
        for pattern, reason in job.engine.bench.refused_flags.items():
            if _matches(argument, pattern):
                flag = printable(argument.words[0].partition("=")[0])
                raise InputError(
                    f"A {title} server with {flag} cannot be measured: {reason}.",
                    "Give a command without it, for one node.",
                )
    if launch.setup is None or launch.mounts is not None or launch.inherited is not None or _is_wrapped(launch):
        plain = replace(launch, prefix=launch.program, setup=(), exported=launch.variables, mounts=None)
        raise InputError(
            "bench starts and stops the servers itself, so it cannot do so through a container, a cluster, sudo or "
            "a scheduler.",
            "Open a shell where the server runs, with the folder of results in reach, and give bench this command "
            f"there:\n  {stored_command(replace(job, launch=plain))}",
        )
    if job.engine.bench.client_trusts_model and not _has(job, "--trust-remote-code"):
        raise InputError(
            f"{title}'s benchmark client runs any code that comes with the model's tokenizer, and your command does "
            "not allow that.",
            "If you trust the model's files, add --trust-remote-code.",
        )
    overruled = [flag.partition("=")[0] for flag in job.engine.bench.server_flags]
    for argument in configured:
        if _matches(argument, job.engine.bench.dropped_flags) and argument.words[0] not in overruled:
            raise InputError(
                f"The --config file sets {printable(argument.words[0])}, which bench cannot turn off.",
                "Give a copy of the file without it.",
            )
    return launch


def as_side(job: Job, side: Side) -> Job:
    """The job whose command has that side's changes."""
    flags = {argument.key or argument.words[0]: argument.words for argument in read_arguments(side.flags)}
    return with_changed_command(job, Change(flags=flags, variables=side.environment))


def variables_of(job: Job) -> dict[str, str]:
    """What its server would get."""
    assert job.launch
    return {**os.environ, **{name: os.path.expandvars(value) for name, value in job.launch.variables.items()}}


def isolating_variables(job: Job, folder: Path) -> dict[str, str]:
    """They keep all that a server compiles or tunes in the folder, and its own sockets on loopback."""
    subfolders = dict(_CACHE_VARIABLES)
    if store_variable := job.engine.cutlass.store_variable:
        subfolders[store_variable] = STORE_SUBFOLDER
    caches = {name: str(folder / subfolder) for name, subfolder in subfolders.items()}
    return {**caches, **job.engine.bench.variables(folder, variables_of(job)), **_LOOPBACK_VARIABLES}


def address_flags(job: Job, port: object, api_key: str) -> list[str]:
    """They come last, and so overrule a config file too. With a key of our own, the user's is never needed."""
    key = [] if _has(job, job.engine.bench.keyless_flags) else [f"--api-key={api_key}"]
    return ["--host", HOST, "--port", str(port), *key, *job.engine.bench.server_flags]


def without_address(job: Job) -> Job:
    assert job.launch
    patterns = (_OVERRULED_FLAGS, job.engine.bench.dropped_flags)
    kept = [each for each in job.launch.arguments if not any(_matches(each, pattern) for pattern in patterns)]
    return replace(job, launch=replace(job.launch, arguments=tuple(kept)))


def server_line(job: Job, folder: Path, port: int, api_key: str) -> str:
    isolated = with_changed_command(without_address(job), Change(variables=isolating_variables(job, folder))).launch
    assert isolated
    ours = Argument(tuple(address_flags(job, port, api_key)))
    return _line(job, replace(isolated, arguments=(*isolated.arguments, ours)))


def client_words(job: Job, drive: Drive) -> list[str]:
    """From our own Python, whose engine's release we know."""
    release = job.engine.releases.installed() or job.deployment.release
    return [sys.executable, "-P", "-m", *job.engine.bench.client(drive, release)]


def client_line(job: Job, drive: Drive) -> str:
    """In the server's working folder and with its variables, which the way to its tokenizer may need."""
    launch = job.launch
    assert launch
    passed_on = [
        each for each in (*_configured(launch), *launch.arguments) if _matches(each, job.engine.bench.client_flags)
    ]
    unproxied = ",".join(filter(None, [HOST, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    variables: Mapping[str, str] = {"OPENAI_API_KEY": drive.api_key, "no_proxy": unproxied, "NO_PROXY": unproxied}
    assignments = [*filter(ASSIGNMENT.fullmatch, launch.prefix), *map("=".join, variables.items())]
    return _line(job, replace(launch, prefix=(*assignments, *client_words(job, drive)), arguments=tuple(passed_on)))


def _line(job: Job, launch: Launch) -> str:
    line = whole_command(replace(job, launch=launch))
    assert line is not None
    return line


def _configured(launch: Launch) -> list[Argument]:
    """The flags that its --config file stands for. One that only a container has is left to the refusal of that."""
    arguments = []
    for each in (each for each in launch.arguments if each.key == "config" and launch.mounts is None):
        path = local_path(each.words[-1].removeprefix("--config="), Path())
        try:
            settings = yaml.safe_load(read_text(path, MAX_YAML_BYTES))
        except (InputError, yaml.YAMLError):
            raise InputError(f"bench cannot read the --config file {path}.", "Give its absolute path.") from None
        for name, value in settings.items() if isinstance(settings, dict) else ():
            if value is not None and value is not False:
                flag = "--" + str(name).replace("_", "-")
                arguments.append(Argument((flag,) if value is True else (flag, str(value))))
    return arguments


def _has(job: Job, pattern: str) -> bool:
    assert job.launch
    return any(_matches(each, pattern) for each in (*job.launch.arguments, *_configured(job.launch)))


def _matches(argument: Argument, pattern: str) -> bool:
    flag, *attached = argument.words[0].split("=", 1)
    return bool(re.match(pattern, " ".join([flag.replace("_", "-"), *attached, *argument.words[1:]]), re.DOTALL))


def _is_wrapped(launch: Launch) -> bool:
    """By a program that we do not know. A word after a flag may be that flag's value."""
    words: Sequence[str] = launch.prefix[:-2] if launch.prefix[-1:] == ("serve",) else launch.prefix[:-1]
    return not all(
        ASSIGNMENT.fullmatch(word)
        or word.startswith("-")
        or previous.startswith("-")
        or _LOCAL_WRAPPERS.fullmatch(word)
        for previous, word in zip(["", *words], words, strict=False)
    )
