"""The lines of bash that start a side's server, and the client that drives it."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from moe_autotune.advice.command import changed_launch, stored_command, whole_command
from moe_autotune.bench import distrusting
from moe_autotune.bench.record import Side
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.core.values import flag_name, key_name, printable
from moe_autotune.engines.bench import Drive
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.job import Job
from moe_autotune.planning.launch import Argument, Launch
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.files.presets import local_path
from moe_autotune.readers.launch.command_line import read_arguments
from moe_autotune.readers.launch.quoting import ASSIGNMENT
from moe_autotune.readers.log.quoting import secrets_in
from moe_autotune.server.change import Change
from moe_autotune.server.release import Release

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


@dataclass(frozen=True, repr=False)
class ServerCommand:
    """The user's command, less what says where its server listens."""

    engine: Engine
    release: Release  # of the client, which comes from our own Python
    launch: Launch
    configured: tuple[Argument, ...] = ()  # the flags that its --config file stands for
    secrets: frozenset[str] = frozenset()  # among all that the user gave, whether or not the server gets it

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return *self.configured, *self.launch.arguments

    @property
    def variables(self) -> dict[str, str]:
        """What its server would get."""
        own = {name: os.path.expandvars(value) for name, value in self.launch.variables.items()}
        return {**os.environ, **own}

    def as_side(self, side: Side) -> "ServerCommand":
        flags = {argument.key or argument.words[0]: argument.words for argument in read_arguments(side.flags)}
        change = Change(flags=flags, variables=side.environment)
        return replace(self, launch=changed_launch(self.launch, change, self.engine))

    def isolating_variables(self, folder: Path) -> dict[str, str]:
        """They keep all that a server compiles or tunes in the folder, and its own sockets on loopback."""
        subfolders = dict(_CACHE_VARIABLES)
        if store_variable := self.engine.cutlass.store_variable:
            subfolders[store_variable] = STORE_SUBFOLDER
        caches = {name: str(folder / subfolder) for name, subfolder in subfolders.items()}
        return {**caches, **self.engine.bench.variables(folder, self.variables), **_LOOPBACK_VARIABLES}

    def address_flags(self, port: object, api_key: str) -> tuple[str, ...]:
        """They come last, and so overrule a config file too. With a key of our own, the user's is never needed."""
        key = [] if self._matching(self.engine.bench.keyless_flags) else [f"--api-key={api_key}"]
        return "--host", HOST, "--port", str(port), *key, *self.engine.bench.server_flags

    def server_line(self, folder: Path, port: int, api_key: str) -> str:
        isolated = changed_launch(self.launch, Change(variables=self.isolating_variables(folder)), self.engine)
        return _line(isolated, isolated.prefix, (*isolated.arguments, Argument(self.address_flags(port, api_key))))

    def client_words(self, drive: Drive) -> list[str]:
        is_too_trusting = self.engine.bench.client_trusts_model and not self._matching("--trust-remote-code$")
        starter = distrusting.__file__ if is_too_trusting else "-m"
        return [sys.executable, "-P", starter, *self.engine.bench.client(drive, self.release)]

    def client_line(self, drive: Drive) -> str:
        """In the server's working folder and with its variables, which the way to its tokenizer may need."""
        unproxied = ",".join(filter(None, [HOST, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        ours = f"OPENAI_API_KEY={drive.api_key}", f"no_proxy={unproxied}", f"NO_PROXY={unproxied}"
        prefix = *filter(ASSIGNMENT.fullmatch, self.launch.prefix), *ours, *self.client_words(drive)
        return _line(self.launch, prefix, self._matching(self.engine.bench.client_flags))

    def _matching(self, pattern: str) -> tuple[Argument, ...]:
        """Of a flag and its `--no-` form, the last one holds."""
        last = {key_name(each.words[0].partition("=")[0]).removeprefix("no_"): each for each in self.arguments}
        return tuple(each for each in last.values() if _matches(each, pattern))


def runnable_command(job: Job) -> ServerCommand:
    """Refuses one that would start anything beyond our reach."""
    launch, engine = job.launch, job.engine
    if launch is None:
        raise InputError(
            "bench needs the whole serve command, or the script that holds it.",
            f"Give it after the folder, as in `moe-autotune bench tuned {engine.name} serve MODEL`.",
        )
    configured = tuple(_configured(launch))
    for argument in (*launch.arguments, *configured):
        for pattern, reason in engine.bench.refused_flags.items():
            if _matches(argument, pattern):
                flag = printable(argument.words[0].partition("=")[0])
                raise InputError(
                    f"A {engine.title} server with {flag} cannot be measured: {reason}.",
                    "Give a command without it, for one node.",
                )
    if launch.setup is None or launch.mounts is not None or launch.inherited is not None or _is_wrapped(launch):
        plain = replace(launch, prefix=launch.program, setup=(), exported=launch.variables, mounts=None)
        raise InputError(
            "bench starts and stops the servers itself, so it cannot do so through a container, a cluster, sudo or "
            "a scheduler.",
            "Open a shell where the server runs, with the folder of results in reach, and give bench this command "
            f"there:\n  {stored_command(plain)}",
        )
    overruled = [flag.partition("=")[0] for flag in engine.bench.server_flags]
    for argument in configured:
        if _matches(argument, engine.bench.dropped_flags) and argument.words[0] not in overruled:
            raise InputError(
                f"The --config file sets {printable(argument.words[0])}, which bench cannot turn off.",
                "Give a copy of the file without it.",
            )
    dropped = f"{_OVERRULED_FLAGS}|{engine.bench.dropped_flags}"
    kept = tuple(argument for argument in launch.arguments if not _matches(argument, dropped))
    release = engine.releases.installed() or job.deployment.release
    secrets = frozenset(secret for argument in (*launch.arguments, *configured) for secret in _secrets(argument))
    return ServerCommand(engine, release, replace(launch, arguments=kept), configured, secrets)


def _secrets(argument: Argument) -> Iterator[str]:
    flag, *attached = argument.words[0].split("=", 1)
    return secrets_in([*attached, *argument.words[1:]], flag)


def _line(launch: Launch, prefix: tuple[str, ...], arguments: tuple[Argument, ...]) -> str:
    line = whole_command(replace(launch, prefix=prefix, arguments=arguments))
    assert line is not None
    return line


def _configured(launch: Launch) -> Iterator[Argument]:
    """A file that only a container has is left to the refusal of that."""
    for argument in launch.arguments:
        if argument.key != "config" or launch.mounts is not None:
            continue
        path = local_path(argument.words[-1].removeprefix("--config="), Path())
        try:
            settings = yaml.safe_load(read_text(path, MAX_YAML_BYTES))
        except (InputError, yaml.YAMLError):
            raise InputError(f"bench cannot read the --config file {path}.", "Give its absolute path.") from None
        for name, value in settings.items() if isinstance(settings, dict) else ():
            if isinstance(value, bool):
                yield Argument((flag_name(str(name) if value else f"no_{name}"),))
            elif value is not None:
                values = value if isinstance(value, list) else [value]
                yield Argument((flag_name(str(name)), *map(str, values)))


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
