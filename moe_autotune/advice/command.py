"""A serve command, and the job that it describes, with a change put in."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.engine import Engine
from moe_autotune.planning.job import Job
from moe_autotune.planning.launch import SETUP_PROGRAMS, Argument, Launch, Word
from moe_autotune.planning.plugins import with_plugins
from moe_autotune.readers.launch.command_line import engine_of_image
from moe_autotune.readers.launch.edits import edited, serve_words
from moe_autotune.readers.launch.privacy import HIDDEN, is_flag_name, is_read_variable, storable_words
from moe_autotune.readers.launch.quoting import ASSIGNMENT, WHOLE_VARIABLE, respelled, source_of
from moe_autotune.server.change import Change

PLACEHOLDER = "${YOUR_"  # how a value begins that a stored command leaves to its reader

_PROGRAM_WORDS = re.compile(
    rf"(\S*/)?({'|'.join(ENGINES)}|python[\d.]*|uv|docker|podman|nerdctl|sudo|env|nohup|srun|numactl|time|ssh|kubectl)"
    rf"|{'|'.join(engine.flags.server_module for engine in ENGINES.values())}|serve|run|exec|compose|activate|load|--"
)


def with_plugin_list(job: Job, change: Change) -> Change:
    """With any longer list of plugins that the job's server needs, to act on the change's variables."""
    name = job.engine.plugins_variable
    inherited = job.launch.inherited if job.launch else None
    shells = {name: os.environ[name]} if name in os.environ and (inherited is None or name in inherited) else {}
    return replace(change, variables=with_plugins(job.engine, {**shells, **job.variables}, change.variables))


def changed_launch(launch: Launch, change: Change, engine: Engine) -> Launch:
    assignments = [_our_assignment(engine, name, value) for name, value in change.variables.items()]
    arguments = [Argument(words, key) for key, words in change.flags.items()]
    folders = [value for value in dict.fromkeys(change.variables.values()) if Path(value).is_absolute()]
    return edited(launch, assignments, arguments, folders)


def with_changed_command(job: Job, change: Change) -> Job:
    """The changed job, whose serve command has the change too."""
    return replace(job.changed(change), launch=job.launch and changed_launch(job.launch, change, job.engine))


def whole_command(launch: Launch | None) -> str | None:
    """What runs in bash as the user's own did, secrets and all. None if no one line can stand for theirs."""
    if launch is None or launch.setup is None:
        return None
    arguments = [word for argument in launch.arguments for word in argument.words]
    return _in_turn([shell_line(words) for words in (*launch.setup, [*launch.prefix, *arguments])])


def stored_command(launch: Launch | None) -> str | None:
    """The same for a file. Each value that we do not read becomes a variable, without which bash stops."""
    if launch is None or launch.setup is None:
        return None
    hider = _Hider()
    steps = [hider.step(step) for step in launch.setup if step[0] in SETUP_PROGRAMS]
    assigned = {word.partition("=")[0] for word in launch.prefix}
    exported = [f"{name}={value}" for name, value in launch.exported.items()]
    exported = [word for word in exported if word.partition("=")[0] not in assigned or launch.mounts is not None]
    words = [*hider.prefix([*exported, *launch.prefix]), *map(hider.argument, launch.arguments)]
    return _in_turn([*steps, " ".join(words)])


def verify_arguments(launch: Launch | None) -> str:
    """What `verify` needs of the command, and of the flags beside it. It holds only what we read."""
    if launch is None:
        return ""
    needed = [each for each in launch.arguments if each.key or HIDDEN not in "".join(storable_words(each))]
    words = serve_words(replace(launch, arguments=tuple(needed)))
    return shell_line([*launch.own_flags, *words])


def is_program_word(word: str) -> bool:
    """Whether it names a program, or an engine's image, and so is no secret."""
    return "://" not in word and bool(_PROGRAM_WORDS.fullmatch(word) or engine_of_image(word))


def shell_line(words: Sequence[str]) -> str:
    return " ".join(map(source_of, words))


class _Hider:
    """Spells words for a stored command."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def step(self, words: Sequence[str]) -> str:
        if words[0] == "unset":
            return shell_line(words)
        return " ".join([words[0], *self.prefix(words[1:], "source" if words[0] == "." else words[0])])

    def prefix(self, words: Sequence[str], purpose: str = "word") -> list[str]:
        sources = []
        for previous, word in zip(["", *words], words, strict=False):
            flag, equals, value = word.partition("=")
            if isinstance(word, Word) and word.is_ours:
                sources.append(word.source)
            elif ASSIGNMENT.fullmatch(word) and (flag.isupper() or not previous.startswith("-")):
                is_read = is_read_variable(flag, value)
                sources.append(_kept(word) if is_read else f"{flag}={self._value(value, flag)}")
            elif is_flag_name(flag):
                sources.append(f"{flag}={self._value(value, flag)}" if equals else flag)
            elif self._is_name(previous, word):
                sources.append(_kept(word))
            else:
                sources.append(self._value(word, previous if _takes_value(previous) else purpose))
        return sources

    def argument(self, argument: Argument) -> str:
        flag, equals, attached = argument.words[0].partition("=")
        purpose = flag if is_flag_name(flag) else "word"
        sources = []
        for word, storable in zip(argument.words, storable_words(argument), strict=True):
            if word == storable:
                sources.append(_kept(word))
            elif equals and is_flag_name(flag):
                sources.append(f"{flag}={self._value(attached, purpose)}")
            else:
                sources.append(self._value(word, purpose))
        return " ".join(sources)

    def _is_name(self, previous: str, word: str) -> bool:
        is_passed_on = previous in ("-e", "--env") and word.isidentifier() and word.isupper()
        return is_passed_on or is_program_word(word)

    def _value(self, value: str, purpose: str) -> str:
        if variable := WHOLE_VARIABLE.fullmatch(value):
            return f'"${{{variable[1] or variable[2]}:?}}"'
        name = re.sub(r"[^A-Za-z0-9]+", "_", purpose).strip("_").upper()
        self._uses[name] += 1
        number = f"_{self._uses[name]}" if self._uses[name] > 1 else ""
        return f'"{PLACEHOLDER}{name}{number}:?}}"'


def _takes_value(word: str) -> bool:
    """Only to name a variable well: what follows one of Docker's switches is no value of it."""
    return is_flag_name(word) and word not in ("--rm", "--privileged", "--init", "--detach", "-d", "-it", "-itd")


def _kept(word: str) -> str:
    """By its value, since its spelling may name variables that only the script sets."""
    text = str(word)
    return respelled(text).source if "${" in text else source_of(text)


def _in_turn(commands: Sequence[str]) -> str:
    """In a subshell, so that the one that they are pasted into stays as it is."""
    return commands[0] if len(commands) == 1 else f"({'; '.join(commands)})"


def _our_assignment(engine: Engine, name: str, value: str) -> Word:
    text = f"{name}={value}"
    source = respelled(text).source if name == engine.plugins_variable else f"{name}={shlex.quote(value)}"
    return Word(text, source, is_ours=True)
