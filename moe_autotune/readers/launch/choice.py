"""From the serve commands that a file holds to the one that is meant, and from its words to settings."""

import contextlib
import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import printable, shown
from moe_autotune.planning.launch import Launch
from moe_autotune.readers.files.sources import Source
from moe_autotune.readers.launch.command_line import SERVE_COMMAND, GivenCommand, read_words
from moe_autotune.readers.launch.script.words import UNKNOWN
from moe_autotune.readers.launch.search import Search
from moe_autotune.readers.launch.serve_command import ServeCommand
from moe_autotune.readers.settings import UNREAD_CONTENT, find_setting

MAX_COMMANDS = 64

_FLAG_LIST = re.compile(r"\$\{\w*(ARGS|FLAGS|OPTS|OPTIONS|PARAMS|EXTRA|\[@\])\w*\}")


def find_commands(source: Source, documents: list[Any] | None, search: Search) -> list[ServeCommand]:
    """The serve commands that the source's `choice` allows: at least one."""
    try:
        if documents is None:
            search.read_script(source.text)
        else:
            search.read_containers(documents)
    except InputError as error:
        raise InputError(f"In {source.name}, {error}") from None
    except RecursionError:
        raise InputError(
            f"{source.name} is nested too deeply, or calls itself. Give the serve command alone."
        ) from None
    commands = search.findings.commands
    if not commands:
        raise _none_found(source, search.findings.unknown_images)
    chosen = [command for command in commands if _is_chosen(command, source.choice)]
    if not chosen:
        raise InputError(f"{source.name} has no server named {shown(source.choice)}. {_choices(source, commands)}")
    if len(chosen) > MAX_COMMANDS:
        raise InputError(f"{source.name} starts over {MAX_COMMANDS} servers, the limit. {_choices(source, commands)}")
    return chosen


def several_servers(source: Source, commands: list[ServeCommand]) -> InputError:
    return InputError(f"{source.name} can start servers with different settings. {_choices(source, commands)}")


def command_settings(command: ServeCommand, source: Source, overruled: Container[str]) -> dict[str, Any]:
    """Its settings, without those that the user has overruled, which so need not be known."""
    settings, loose = read_words(command.words, is_pasted=True)
    first_argument = command.words[2:3] if command.words[1] == "serve" else []
    if loose and (loose[:1] == first_argument or not UNKNOWN.search(loose[0])):
        settings = {"model": loose.pop(0), **settings}
    for word in (*loose, *filter(_FLAG_LIST.fullmatch, command.words)):
        _require_known(word, "may hold flags", source)
    if loose:
        raise InputError(f"In {source.name}, the serve command has {shown(loose[0])} with no flag before it.")
    for name, value in list(settings.items()):
        if not (setting := find_setting(name)):
            continue
        if setting.key in overruled and setting.key != "engine":
            del settings[name]
        elif setting.key == "nnodes" and UNKNOWN.search(str(value)):
            settings[name] = None  # a cluster's scheduler gives it, and it changes no size
        elif setting.key not in (*UNREAD_CONTENT, "env"):
            _require_known(str(value), f"gives {name}", source)
            if setting.key in ("model", "config"):
                settings[name] = _as_mounted(value, setting.key, command)
    settings["env"] = {**command.launch.variables, **settings.get("env", {})}
    settings[SERVE_COMMAND] = GivenCommand(replace(command.launch, arguments=settings[SERVE_COMMAND].launch.arguments))
    return settings


def as_a_shell_runs(line: str, launch: Launch) -> Launch:
    """A pasted line's launch, with each word as it is spelled there."""
    search = Search(Path(), {}, None)
    with contextlib.suppress(InputError, RecursionError):
        search.read_script(line)
        for command in search.findings.commands[:1]:
            arguments = read_words(command.words, is_pasted=True)[0][SERVE_COMMAND].launch.arguments
            if len(arguments) == len(launch.arguments):  # or else it spans lines, with no backslashes
                return replace(command.launch, arguments=arguments, variables=launch.variables)
    return replace(launch, setup=None)


def _as_mounted(name: Any, key: str, command: ServeCommand) -> object:
    """A path in a container, as we can reach it."""
    if not isinstance(name, str):
        return name
    if key == "config" and name in command.mounts.texts:
        return Source(name, command.mounts.texts[name])
    host_path = command.mounts.host_path(name) if Path(name).is_absolute() else None
    return str(host_path or name)


def _require_known(text: str, role: str, source: Source) -> None:
    if not (missing := UNKNOWN.search(text)):
        return
    name = missing[1] or missing[3]
    if not name or name.isdigit():
        raise InputError(
            f"In {source.name}, {missing[0]} {role}, and only running it would tell how. "
            "Give that setting as a flag, or write it out."
        )
    raise InputError(
        f"In {source.name}, ${name} {role}, and the file does not settle its value. "
        f"Give it among the arguments, as {name}=VALUE."
    )


def _is_chosen(command: ServeCommand, choice: str) -> bool:
    return not choice or set(choice.split("/")) <= set(command.names)


def _choices(source: Source, commands: list[ServeCommand]) -> str:
    labels = list(dict.fromkeys("/".join(filter(None, command.names)) for command in commands))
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
