"""From the serve commands that a file holds to the one that is meant, and from its words to settings."""

import contextlib
import posixpath
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists
from moe_autotune.core.values import printable, shown
from moe_autotune.engines.parser import Parser
from moe_autotune.planning.launch import Launch, ServeFile
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.launch.command_line import SERVE_COMMAND, GivenCommand, is_flag, read_words
from moe_autotune.readers.launch.marks import PLAIN_MARK
from moe_autotune.readers.launch.privacy import PLANNED_VARIABLES
from moe_autotune.readers.launch.search import Search
from moe_autotune.readers.launch.serve_command import ServeCommand, require_unix_lines
from moe_autotune.readers.settings import UNREAD_CONTENT, find_setting

MAX_COMMANDS = 64

_FLAG_LIST = re.compile(r"\$\{\w*(ARGS|FLAGS|OPTS|OPTIONS|PARAMS|EXTRA)\w*\}|.*\[@\]\}.*", re.DOTALL)
_BROKEN_WORDS = {
    r"\s+(--?[A-Za-z]\S*)?": "A backslash joins no lines there, and keeps the space after it. Remove the backslash.",
    r"--?[A-Za-z][\w.-]*\s.*": "The engine does not split it. Make the flag and its value a word, or an item, each.",
    r"[\u2013\u2014][a-z][\w=-]*|--?[\w-]+\xa0.*|\xa0.*": "That is a web page's dash or space. Type it again.",
}
_OR_THE_LOG = "or give the server's log"


def find_commands(source: Source, search: Search) -> list[ServeCommand]:
    """The serve commands that the source's `choice` allows: at least one."""
    documents = source.documents
    if documents is None:
        require_unix_lines(source.saved_text, source.name)
    try:
        if documents is None:
            search.read_script(source.text, Path(source.name).name)
        else:
            search.read_containers(documents, source.path)
    except InputError as error:
        raise InputError(f"In {source.name}, {error}") from None
    except RecursionError:
        raise InputError(
            f"{source.name} is nested too deeply, or calls itself. Give the serve command alone."
        ) from None
    commands = search.findings.commands
    if not commands:
        raise _none_found(source, search.findings.unknown_images)
    chosen = [command for command in commands if is_chosen(command, source.choice)]
    if not chosen:
        raise InputError(f"{source.name} has no server named {shown(source.choice)}. {_choices(source, commands)}")
    if len(chosen) > MAX_COMMANDS:
        raise InputError(f"{source.name} starts over {MAX_COMMANDS} servers, the limit. {_choices(source, commands)}")
    for command in chosen:
        if command.site.obstacle:
            raise InputError(f"In {source.name}, {command.site.obstacle}")
    file = ServeFile(source.name, source.path, source.text, source.choice, search.pinned, search.engine)
    return [replace(command, launch=replace(command.launch, file=file)) for command in chosen]


def several_servers(source: Source, commands: list[ServeCommand]) -> InputError:
    return InputError(f"{source.name} can start servers with different settings. {_choices(source, commands)}")


def command_settings(command: ServeCommand, source: Source, overruled: Container[str]) -> dict[str, Any]:
    """Its settings, without those that the user has overruled, which so need not be known."""
    _require_whole_words(command.words, source)
    settings, loose = read_words(command.words, is_pasted=True)
    first_argument = command.words[2:3] if command.words[1] == "serve" else []
    if loose and (loose[:1] == first_argument or not PLAIN_MARK.search(loose[0])):
        settings = {"model": loose.pop(0), **settings}
    needed = dict.fromkeys((*loose, *filter(_FLAG_LIST.fullmatch, command.words)), "may hold flags")
    for name, value in list(settings.items()):
        if not (setting := find_setting(name)):
            continue
        if setting.key in overruled and setting.key != "engine":
            del settings[name]
        elif setting.key == "nnodes" and PLAIN_MARK.search(str(value)):
            settings[name] = None  # a cluster's scheduler gives it, and it changes no size
        elif setting.key not in (*UNREAD_CONTENT, "env"):
            needed[str(value)] = f"gives {name}"
            if setting.key in ("model", "config") and isinstance(value, str) and not PLAIN_MARK.search(value):
                settings[name] = _model(value, command) if setting.key == "model" else _config(value, command, source)
    variables = command.launch.variables
    pinned = command.launch.file.pinned if command.launch.file else {}
    for name, value in variables.items():
        if name in PLANNED_VARIABLES and name not in pinned:
            needed[value] = f"gives {name}"
    _require_known(needed, command.literals, source.name)
    if loose:
        raise InputError(f"In {source.name}, the serve command has {shown(loose[0])} with no flag before it.")
    for name in settings.get("env", ()):
        raise InputError(
            f"In {source.name}, {printable(name)}= comes after the program, as an argument. Put it before."
        )
    if command.site.image:
        settings["container_image"] = command.site.image
    settings["env"] = dict(variables)
    settings[SERVE_COMMAND] = GivenCommand(replace(command.launch, arguments=settings[SERVE_COMMAND].launch.arguments))
    return settings


def as_a_shell_runs(line: str, launch: Launch) -> Launch:
    """A pasted line's launch, with each word as it is spelled there."""
    search = Search(Path(), {}, None)
    with contextlib.suppress(InputError, RecursionError):
        search.read_script(line)
        for command in search.findings.commands[:1]:
            arguments = command.arguments()
            if len(arguments) == len(launch.arguments):  # or else it spans lines, with no backslashes
                return replace(command.launch, arguments=arguments, variables=launch.variables)
    return replace(launch, setup=None)


def _model(name: str, command: ServeCommand) -> str:
    """Its folder as we can reach it, if it is one."""
    found = command.site.our_path(posixpath.join(command.folder or "", name))
    is_given_whole = name.startswith("/") and not exists(Path(name))
    return str(found) if found and found.is_absolute() and (exists(found) or is_given_whole) else name


def _config(name: str, command: ServeCommand, source: Source) -> Source | str:
    path = posixpath.normpath(posixpath.join(command.folder or "", name))
    if command.site.is_written(name):
        raise InputError(
            f"In {source.name}, an earlier command may change {printable(name)}. "
            f"Give the serve command alone, with that file as it is then, {_OR_THE_LOG}."
        )
    if not (command.folder or name.startswith(("/", "~"))):
        raise InputError(
            f"In {source.name}, we cannot tell which folder {printable(name)} is in. "
            f"Give the serve command alone, with that file's path, {_OR_THE_LOG}."
        )
    if path in command.site.config_map_texts:
        return Source(name, command.site.config_map_texts[path])
    return name if name.startswith("~") else str(command.site.host_path(path) or path)


def _require_whole_words(words: Sequence[str], source: Source) -> None:
    for previous, word in pairwise(words):
        may_be_a_value = is_flag(previous) and (word.startswith("-") or (word.isspace() and previous.endswith("-str")))
        for pattern, fix in _BROKEN_WORDS.items():
            if not may_be_a_value and re.fullmatch(pattern, word, re.DOTALL):
                start = re.sub(r"(?s)(\S)([\s=]).*", r"\1\2...", word)  # the rest may be a secret
                raise InputError(f"In {source.name}, the server would get {shown(start)} as one word. {fix}")


def require_no_hidden_flags(launch: Launch, parser: Parser) -> None:
    """An open value after a switch is no value of it. Only the release's parser knows every switch."""
    for flag, *values in (argument.words for argument in launch.arguments):
        meant = parser.meant(flag) if values and PLAIN_MARK.match(values[0]) else None
        if meant and launch.file and parser.rules[meant.flag].get("nargs") == 0:
            _require_known({values[0]: "may hold flags"}, frozenset(), launch.file.name)


def _require_known(needed: dict[str, str], literals: frozenset[str], file_name: str) -> None:
    """`needed` holds each text that the plan depends on, and what it does."""
    gaps = [(mark, role) for text, role in needed.items() for mark in PLAIN_MARK.finditer(text)]
    if not gaps:
        return
    for mark, role in gaps:
        if mark[0] in literals:
            fix = f"In Kubernetes, write $({mark[1]}). Elsewhere, mend its quotes or dollar signs"
            raise InputError(f"In {file_name}, {mark[0]} {role}, and reaches the server unexpanded. {fix}.")
        if not mark[1] or mark[1].isdigit():
            expansion = f"${mark[1]}" if mark[1] and not mark[2] else "an expansion"
            raise InputError(
                f"In {file_name}, {expansion} {role}, and only running it would tell how. "
                f"Give that setting as a flag, write it out, {_OR_THE_LOG}."
            )
    first, role = gaps[0]
    wanted = dict.fromkeys(f"{mark[1]}=VALUE" for mark, _ in gaps)
    which = "it" if len(wanted) == 1 else "it and the others"
    raise InputError(
        f"In {file_name}, ${first[1]} {role}, and the file does not settle its value. "
        f"Give {which} among the arguments, as {' '.join(wanted)}, {_OR_THE_LOG}."
    )


def is_chosen(command: ServeCommand, choice: str) -> bool:
    return not choice or set(choice.split("/")) <= set(command.site.names)


def _choices(source: Source, commands: list[ServeCommand]) -> str:
    labels = list(dict.fromkeys("/".join(filter(None, command.site.names)) for command in commands))
    if len(labels) == 1 and not source.choice:
        return "They come from one place, so give the variables that decide, or the serve command alone."
    file_name = source.name if source.path else "-"
    listed = ", ".join(printable(f"{file_name}#{label}") for label in labels[:10])
    return f"Choose one{' by its line' if labels[0].isdigit() else ''}: {listed}."


def _none_found(source: Source, unknown_images: list[str]) -> InputError:
    if unknown_images:
        return InputError(
            f"In {source.name}, {shown(unknown_images[0])} gets flags but no command, so the image decides what runs. "
            "Say which engine it starts, with --engine."
        )
    return InputError(
        f"{source.name} holds no serve command that we can find. "
        "It must run `vllm serve`, `python -m sglang.launch_server` or the vllm-openai image."
    )
