"""What a command amounts to where it runs: a server, another script to follow, or something else."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from moe_autotune.core.errors import InputError
from moe_autotune.planning.launch import Launch, Word
from moe_autotune.readers.launch.command_line import Launcher, find_launcher
from moe_autotune.readers.launch.docker import DockerRun, docker_run
from moe_autotune.readers.launch.marks import PLAIN_MARK, is_known, plain, unknown
from moe_autotune.readers.launch.prefix import inherited_names, mounted_folders, reaching_variables
from moe_autotune.readers.launch.quoting import source_of
from moe_autotune.readers.launch.serve_command import FoundCommands, Mounts, ServeCommand
from moe_autotune.readers.launch.wrappers import inner_script, script_index

# These change no file that they name, and may name a server without starting it.
_ONLOOKERS = (
    *("echo", "printf", "logger", "grep", "pgrep", "pkill", "killall", "trap"),
    *("cat", "head", "tail", "ls", "chmod", "touch"),
)
_OPEN_WORDS = re.compile(r"\$\(\.\.\.\)|\$\{\w+\[@\]\}")
# These make the caller's environment, which we take to be empty.
_ENVIRONMENT_SCRIPT = re.compile(r"(^activate|bin/activate|conda\.sh|bashrc|[./_]profile)$")
_EDITORS = ("sed", "awk", "pip", ":>")  # these start no server either


class Start(NamedTuple):
    words: Sequence[str]
    assignments: Sequence[str]  # as they are spelled before the words
    environment: Mapping[str, str]  # with those
    folder: str
    setup: tuple[tuple[str, ...], ...] | None = None
    is_open: bool = False  # whether it may have any other variable too


class Script(NamedTuple):
    text: str
    name: str
    arguments: Sequence[str]
    start: Start
    site: "Site"


@dataclass(frozen=True, kw_only=True)
class Site:
    """A machine or a container."""

    findings: FoundCommands
    pinned: Mapping[str, str]  # the user's values, which no assignment changes
    mounts: Mounts
    launch: Launch = field(default_factory=lambda: Launch(program=(), arguments=()))  # what its servers' have in common
    names: tuple[str, ...] = ()  # these four are a container's
    image: str = ""
    obstacle: str = ""
    place: tuple[str | int, ...] = ()

    def has(self, name: str, folder: str) -> bool:
        return self._is_untouched(name) and self.mounts.has(posixpath.join(folder, name))

    def folder(self, names: Sequence[str], folder: str) -> str | None:
        """Where `cd` leads with those arguments; None unless we see that it is there."""
        name = posixpath.normpath(posixpath.join(folder, *names))
        path = Path(name) if self.launch.mounts is None else self.mounts.host_path(name)
        is_there = len(names) == 1 and is_known(name) and path and os.path.isdir(path)  # noqa: PTH112 (it never raises)
        return name if is_there else None

    def text(self, name: str, folder: str) -> str | None:
        """None if we lack the file, or if the script may have changed it."""
        return self.mounts.text(posixpath.join(folder, name)) if self._is_untouched(name) else None

    def script(self, name: str, folder: str) -> str | None:
        if _ENVIRONMENT_SCRIPT.search(name):
            return ""
        if (text := self.text(name, folder)) is not None:
            require_unix_lines(text, name)
        return text

    def started(self, start: Start, line: int) -> Script | None:
        """Note a server that it starts, or else give the script that it runs."""
        words = list(start.words)
        is_idle = words[0] in (*_ONLOOKERS, *_EDITORS)
        if script := None if is_idle else self._script(start):
            return script
        if launcher := None if is_idle else _launcher([*map(plain, words)]):
            self._add_server(start, launcher, line)
            return None
        if words[0].startswith("--") or re.fullmatch("-[a-z]+", words[0]):
            self.findings.unread.append(f"line {line}, which no backslash joins to the one before")
        if words[0] not in _ONLOOKERS:
            self.findings.others.append([*start.assignments, *words])
            self.findings.written.update(part for word in words[1:] for part in re.findall(r"[\w.+-]+", word))
        return None

    def _is_untouched(self, name: str) -> bool:
        return not is_written(name, self.findings.written)

    def _script(self, start: Start) -> Script | None:
        words = list(start.words)
        if inner := inner_script(words):
            site, inside = self._behind(inner.wrapper, start)
            return Script(inner.text, inner.name, inner.arguments, inside, site)
        if (index := script_index(words)) is None:
            return None
        site, inside = self._behind(words[:index], start)
        text = site.script(words[index], inside.folder)
        # A script that ends in `exec "$@"` hands on the serve command, and may set variables for it.
        name = posixpath.join(inside.folder, words[index])
        return None if text is None else Script(text, name, words[index + 1 :], inside, site)

    def _behind(self, prefix: Sequence[str], start: Start) -> tuple["Site", Start]:
        """Where, and with what, the program after those words runs."""
        shown = [*map(plain, prefix)]
        site, run, inherited = self, docker_run(shown), inherited_names(shown)
        inside = start._replace(environment=reaching_variables(prefix, start.environment))
        if inherited is not None:
            site = replace(site, launch=replace(site.launch, inherited=inherited))
        if (folders := mounted_folders(shown, plain(start.folder))) is not None:
            launch = replace(site.launch, mounts=folders, gpus=run and run.gpus)
            site = replace(site, mounts=Mounts(host_paths=folders), launch=launch, image=run.image if run else "")
            folder = [unknown(), *(run.values("-w", "--workdir") if run else ())][-1]
            inside = inside._replace(folder=folder, is_open=False)
        if any(_OPEN_WORDS.fullmatch(word) and not before.startswith("-") for before, word in pairwise(shown)):
            self.findings.unread.append(f"some of the words after {shown[0]}")
        return site, self._with_env_files(run, start.folder, inside) if run else inside

    def _with_env_files(self, run: DockerRun, folder: str, inside: Start) -> Start:
        variables: dict[str, str] = {}
        for name in run.values("--env-file"):
            if (text := self.text(name, folder)) is None:
                self.findings.unread.append(f"--env-file {name}")
                variables, inside = {each: unknown(each) for each in variables}, inside._replace(is_open=True)
            variables |= re.findall(r"^\s*(\w+)=([^\r\n]*)", text or "", re.MULTILINE)
        return inside._replace(environment={**variables, **inside.environment})

    def _add_server(self, start: Start, launcher: Launcher, line: int) -> None:
        words = start.words
        site, inside = self._behind(words[: launcher.end], start)
        own = {word.partition("=")[0] for word in start.assignments}
        launch = replace(
            site.launch,
            program=launcher.program,
            prefix=_plain_words([*start.assignments, *words[words[0] == "exec" : launcher.end]]),
            setup=start.setup and tuple(map(_plain_words, start.setup)),
            exported={name: plain(value) for name, value in start.environment.items() if name not in own},
            variables={name: plain(value) for name, value in inside.environment.items()},
        )
        piped = [unknown(holds_flags=True)] * ("xargs" in words[: launcher.end])
        command = ServeCommand(
            words=[*launcher.program, *_plain_words([*words[launcher.end :], *piped])],
            names=self.names or (str(line),),
            mounts=site.mounts,
            launch=launch,
            folder=inside.folder if is_known(inside.folder) else None,
            written=frozenset(self.findings.written),
            literals=frozenset(found[0] for found in PLAIN_MARK.finditer(" ".join(words[launcher.end :]))),
            image=site.image,
            obstacle=self.obstacle,
            place=self.place,
        )
        if _identity(command) not in map(_identity, self.findings.commands[-1:]):  # as in a loop that restarts it
            self.findings.commands.append(command)


def is_written(name: str, written: set[str] | frozenset[str]) -> bool:
    return not written.isdisjoint(re.findall(r"[\w.+-]+$", name))


def require_unix_lines(script: str, name: str) -> None:
    if re.search(r"^[^#\n]*\r$", script, re.MULTILINE) or re.match(r"#!.*\r", script):
        raise InputError(
            f"bash would take the Windows line endings (CRLF) of {name} for parts of its words. "
            "Save it with Unix line endings, as dos2unix does."
        )


def _identity(command: ServeCommand) -> object:
    return command.words, command.names, command.place, command.launch.variables


def _launcher(words: Sequence[str]) -> Launcher | None:
    if not (launcher := find_launcher(words)):
        return None
    run = docker_run(words)
    if run and run.end == launcher.end and (entry_points := run.values("--entrypoint")):
        own = find_launcher([entry_points[-1], *words[run.end : run.end + 1]])
        if not own:
            return None
        launcher = replace(own, end=run.end + 1)
    arguments, prefix = words[launcher.end :], words[: launcher.end]
    is_server = arguments and not {"--help", "-h"} & set(arguments) and not {"pull", "tag"} & set(prefix)
    return launcher if is_server else None


def _plain_words(words: Sequence[str]) -> tuple[str, ...]:
    """Each is a `Word`, so that nothing takes it for an operator."""
    return tuple(Word(plain(word), word.source if isinstance(word, Word) else source_of(word)) for word in words)
