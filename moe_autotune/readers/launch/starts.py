"""What a command amounts to where it runs: a server, another script to follow, or something else."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from moe_autotune.planning.launch import Launch, Word
from moe_autotune.readers.launch.command_line import Launcher, find_launcher
from moe_autotune.readers.launch.docker import DockerRun, docker_run
from moe_autotune.readers.launch.marks import PLAIN_MARK, is_known, plain, unknown
from moe_autotune.readers.launch.prefix import inherited_names, mounted_folders, reaching_variables
from moe_autotune.readers.launch.quoting import source_of
from moe_autotune.readers.launch.serve_command import ServeCommand, Site
from moe_autotune.readers.launch.wrappers import inner_script, script_index

# These change no file that they name, and may name a server without starting it.
_ONLOOKERS = (
    *("echo", "printf", "logger", "grep", "pgrep", "pkill", "killall", "trap"),
    *("cat", "head", "tail", "ls", "chmod", "touch"),
)
_OPEN_WORDS = re.compile(r"\$\(\.\.\.\)|\$\{\w+\[@\]\}")
_EDITORS = ("sed", "awk", "pip", ":>")  # these start no server either


class Start(NamedTuple):
    """Any command, as it is about to run."""

    site: Site
    words: Sequence[str]
    environment: Mapping[str, str]
    folder: str
    assignments: Sequence[str] = ()  # as they are spelled before the words; `environment` has them too
    setup: tuple[tuple[str, ...], ...] | None = None
    is_open: bool = False  # whether it may have any other variable too


class Script(NamedTuple):
    text: str
    start: Start  # whose words are the script's name and its arguments


@dataclass
class Findings:
    commands: list[ServeCommand] = field(default_factory=list)
    others: list[list[str]] = field(default_factory=list)  # the commands that start no server, and may change something
    unread: list[str] = field(default_factory=list)  # what may set variables or flags, and is out of our reach
    unknown_images: list[str] = field(default_factory=list)  # those that get an engine's flags, and no command

    def started(self, start: Start, line: int) -> Script | None:
        """Note a server that it starts, or else give the script that it runs."""
        program, *arguments = start.words
        if program in _ONLOOKERS:
            return None
        if program not in _EDITORS:
            if script := self._script(start):
                return script
            if launcher := _launcher([*map(plain, start.words)]):
                self._add_server(start, launcher, line)
                return None
        if program.startswith("--") or re.fullmatch("-[a-z]+", program):
            self.unread.append(f"line {line}, which no backslash joins to the one before")
        self.others.append([*start.assignments, *start.words])
        start.site.written.update(re.findall(r"[\w.+-]+", " ".join(arguments)))
        return None

    def _script(self, start: Start) -> Script | None:
        if inner := inner_script(start.words):
            inside = self._behind(inner.wrapper, start)
            return Script(inner.text, inside._replace(words=inner.words))
        if (index := script_index(start.words)) is None:
            return None
        inside = self._behind(start.words[:index], start)
        name, *arguments = start.words[index:]
        if (text := inside.site.script(name, inside.folder)) is None:
            return None
        # A script that ends in `exec "$@"` hands on the serve command, and may set variables for it.
        return Script(text, inside._replace(words=[posixpath.join(inside.folder, name), *arguments]))

    def _behind(self, prefix: Sequence[str], start: Start) -> Start:
        """Where, and with what, the program after those words runs."""
        shown = [*map(plain, prefix)]
        site, run = start.site, docker_run(shown)
        if (inherited := inherited_names(shown)) is not None:
            site = replace(site, inherited=inherited)
        inside = start._replace(site=site, environment=reaching_variables(prefix, start.environment))
        if (mounts := mounted_folders(shown, plain(start.folder))) is not None:
            site = replace(site, is_ours=False, mounts=mounts, config_maps={}, gpus=None, image="")
            inside = inside._replace(site=site, folder=unknown(), is_open=False)
        if any(_OPEN_WORDS.fullmatch(word) and not before.startswith("-") for before, word in pairwise(shown)):
            self.unread.append(f"some of the words after {shown[0]}")
        return self._in_container(run, start, inside) if run else inside

    def _in_container(self, run: DockerRun, outside: Start, inside: Start) -> Start:
        variables: dict[str, str] = {}
        for name in run.values("--env-file"):
            if (text := outside.site.text(name, outside.folder)) is None:
                self.unread.append(f"--env-file {name}")
                variables = {each: unknown(each) for each in variables}
                inside = inside._replace(is_open=True)
            variables |= re.findall(r"^\s*(\w+)=([^\r\n]*)", text or "", re.MULTILINE)
        return inside._replace(
            site=replace(inside.site, gpus=run.gpus, image=run.image),
            environment={**variables, **inside.environment},
            folder=[inside.folder, *run.values("-w", "--workdir")][-1],
        )

    def _add_server(self, start: Start, launcher: Launcher, line: int) -> None:
        prefix, arguments = start.words[: launcher.end], start.words[launcher.end :]
        inside = self._behind(prefix, start)
        site = inside.site
        own = {word.partition("=")[0] for word in start.assignments}
        launch = Launch(
            program=launcher.program,
            arguments=(),
            prefix=_plain_words([*start.assignments, *prefix[prefix[0] == "exec" :]]),
            setup=start.setup and tuple(map(_plain_words, start.setup)),
            exported={name: plain(value) for name, value in start.environment.items() if name not in own},
            variables={name: plain(value) for name, value in inside.environment.items()},
            inherited=site.inherited,
            mounts=None if site.is_ours else site.mounts,
            config_maps=site.config_maps,
            gpus=site.gpus,
        )
        piped = [unknown(holds_flags=True)] if "xargs" in prefix else []
        command = ServeCommand(
            words=[*launcher.program, *_plain_words([*arguments, *piped])],
            site=replace(site, names=site.names or (str(line),), written=set(site.written)),
            launch=launch,
            folder=inside.folder if is_known(inside.folder) else None,
            literals=frozenset(found[0] for found in PLAIN_MARK.finditer(" ".join(arguments))),
        )
        if _identity(command) not in map(_identity, self.commands[-1:]):  # as in a loop that restarts it
            self.commands.append(command)


def _identity(command: ServeCommand) -> object:
    return command.words, command.site.names, command.site.place, command.launch.variables


def _launcher(words: Sequence[str]) -> Launcher | None:
    if not (launcher := find_launcher(words)):
        return None
    run = docker_run(words)
    if run and run.end == launcher.end and (entry_points := run.values("--entrypoint")):
        own = find_launcher([entry_points[-1], *words[run.end : run.end + 1]])
        if not own:
            return None
        launcher = own._replace(end=run.end + 1)
    arguments, prefix = words[launcher.end :], words[: launcher.end]
    is_server = arguments and not {"--help", "-h"} & set(arguments) and not {"pull", "tag"} & set(prefix)
    return launcher if is_server else None


def _plain_words(words: Sequence[str]) -> tuple[str, ...]:
    """Each is a `Word`, so that nothing takes it for an operator."""
    return tuple(Word(plain(word), word.source if isinstance(word, Word) else source_of(word)) for word in words)
