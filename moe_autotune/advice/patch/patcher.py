"""Tries edits until our own reader finds the advised server in the file, and nothing else changed."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from moe_autotune.advice.patch import command_edits
from moe_autotune.advice.patch.diff import removed_lines, unified_diff
from moe_autotune.advice.patch.publicity import Publicity
from moe_autotune.advice.patch.reading import Reading
from moe_autotune.advice.patch.yaml_edits import YamlText
from moe_autotune.core.errors import InputError
from moe_autotune.export.config_map import MOUNT_PATH, VOLUME_NAME, ConfigMap
from moe_autotune.planning.launch import Argument, ConfigMapVolume, Launch, ServeFile
from moe_autotune.readers.files.documents import MAX_YAML_BYTES
from moe_autotune.readers.launch.choice import is_chosen
from moe_autotune.readers.launch.edits import edited
from moe_autotune.server.change import Change

_MOST_TRIED_CHARACTERS = 16 * MAX_YAML_BYTES  # for one edit, over all the texts that are read back
_MOST_TRIES = 400

Goal = Callable[[Launch, Launch], bool]  # whether a server, after an edit and before it, is as it should be


class NoPatchError(Exception):
    """Its text is a clause that says why."""


class Patcher:
    def __init__(self, file: ServeFile) -> None:
        """Raises `InputError`."""
        self.file = file
        self.original = self.reading = Reading.of(file, file.text)
        self.chosen = [index for index, each in enumerate(self.original.commands) if is_chosen(each, file.choice)]
        sites = [each.site for each in self.original.commands]
        names = [name for site in sites for name in (*site.names, site.image.partition("@")[0])]
        self._publicity = Publicity(self.original.launches, names)

    def diff(self, change: Change, folder: Path | None, config_map: ConfigMap | None) -> str:
        """`folder` is what the change's variables name, if any do. Raises `NoPatchError`."""
        saved = self._saved_text()
        for index in self.chosen:
            is_mounted = folder is not None and self.original.launches[index].mounts is not None
            site = self.original.commands[index].site
            if is_mounted and not (site.place or site.image):
                raise NoPatchError("we cannot tell how the folder would reach that server")
            for name, value in change.variables.items():
                seen = MOUNT_PATH if is_mounted and value == str(folder) else value
                self._edit(index, name, _gaining("variables", name, seen), self._with_variable(index, name, seen))
            if is_mounted and config_map:
                goal = _gaining("config_maps", MOUNT_PATH, ConfigMapVolume(config_map.name, config_map.keys, None))
                self._edit(index, "the volume", goal, self._with_config_map(index, config_map))
            elif is_mounted and folder:
                self._edit(index, "the mount", _gaining("mounts", MOUNT_PATH, folder), self._with_mount(index, folder))
            for key, words in change.flags.items():
                self._set_flag(index, Argument(words, key))
        return unified_diff(
            Path(self.file.name).name, saved, self.original.text, self.reading.text, self._publicity.allows
        )

    def _saved_text(self) -> str:
        if self.file.path is None:
            raise NoPatchError("it is not a file")
        with contextlib.suppress(OSError, UnicodeDecodeError):
            saved = self.file.path.read_bytes().decode()
            if saved.removeprefix("\ufeff").replace("\r\n", "\n") == self.file.text and self.file.name.isprintable():
                return saved
        raise NoPatchError("it has changed since it was read, or is not in UTF-8")

    def _set_flag(self, index: int, argument: Argument) -> None:
        def is_set(after: Launch, before: Launch) -> bool:
            same = [each for each in after.arguments if each.key == argument.key]
            has_it = bool(same) and _last_value(same[-1]) == _last_value(argument)
            keeps_first = after.arguments[0].key == before.arguments[0].key  # a model must stay in front
            others, others_before = (edited(each, [], [argument]) for each in (after, before))
            return has_it and keeps_first and _server(others) == _server(others_before)

        text, lines = self.reading.text, self._lines(index)
        earlier = [each for each in self.reading.launches[index].arguments if each.key == argument.key]
        replaced = [command_edits.with_replaced(text, lines, *map(_last_value, (each, argument))) for each in earlier]
        added = command_edits.with_arguments(text, lines, argument.words, is_yaml=self.reading.documents is not None)
        self._edit(index, argument.words[0], is_set, itertools.chain(*replaced, added))

    def _with_variable(self, index: int, name: str, value: str) -> Iterator[str]:
        text, command = self.reading.text, self.reading.commands[index]
        assignment = f"{name}={shlex.quote(value)}"
        if earlier := command.launch.variables.get(name):
            lines = [span for span in command_edits.line_spans(text) if name in text[slice(*span)]]
            yield from command_edits.with_replaced(text, lines, earlier, shlex.quote(value))
        if "containers" in command.site.place:
            entry = {"name": name, "value": value}
            yield from YamlText(text).with_item((*command.site.place, "env"), entry, name.__eq__)
        elif command.site.place:
            place, tree = (*command.site.place, "environment"), YamlText(text)
            yield from tree.with_item(place, f"{name}={value}", lambda item: item.partition("=")[0] == name)
            yield from tree.with_entry((*place, name), value)
        elif command.site.image:
            yield from command_edits.with_docker_option(text, f"-e {assignment}")
        else:
            yield from command_edits.with_assignment(text, self._lines(index), assignment, command.words[0])

    def _with_mount(self, index: int, folder: Path) -> Iterator[str]:
        text, command = self.reading.text, self.reading.commands[index]
        if command.site.place:
            beside = Path(self.file.name).parent.resolve()
            source = f"./{folder.relative_to(beside)}" if folder.is_relative_to(beside) else folder
            place, volume = (*command.site.place, "volumes"), f"{source}:{MOUNT_PATH}:ro"
            yield from YamlText(text).with_item(place, volume, lambda item: MOUNT_PATH in item.split(":"))
        elif earlier := (command.launch.mounts or {}).get(MOUNT_PATH):
            yield from command_edits.with_replaced(text, command_edits.line_spans(text), str(earlier), str(folder))
        else:
            volume = shlex.quote(f"{folder}:{MOUNT_PATH}:ro")
            yield from command_edits.with_docker_option(text, f"-v {volume}")

    def _with_config_map(self, index: int, config_map: ConfigMap) -> Iterator[str]:
        container, is_ours = self.reading.commands[index].site.place, VOLUME_NAME.__eq__
        for text in YamlText(self.reading.text).with_item((*container, "volumeMounts"), config_map.mount, is_ours):
            yield from YamlText(text).with_item((*container[:-2], "volumes"), config_map.volume, is_ours)

    def _lines(self, index: int) -> list[command_edits.Span]:
        """Those that may hold the command."""
        text, command = self.reading.text, self.reading.commands[index]
        if command.site.place:
            tree = YamlText(text)
            spans = filter(None, (tree.span((*command.site.place, key)) for key in ("entrypoint", "command", "args")))
            return [line for span in spans for line in command_edits.line_spans(text, span)]
        return command_edits.command_lines(text, int(command.site.names[0]), command.words)

    def _edit(self, index: int, subject: str, goal: Goal, texts: Iterable[str]) -> None:
        before, is_secret = self.reading, False
        if goal(before.launches[index], before.launches[index]):
            return
        with contextlib.suppress(yaml.YAMLError):  # the Python loader is stricter about tabs
            for text in itertools.islice(texts, min(_MOST_TRIES, _MOST_TRIED_CHARACTERS // len(before.text))):
                may_copy = all(map(self._publicity.allows, removed_lines(self.original.text, text)))
                if (may_copy or not is_secret) and (after := self._if_right(text, index, goal)):
                    if may_copy:
                        self.reading = after
                        return
                    is_secret = True
        if is_secret:
            raise NoPatchError(
                f"adding {subject} would copy a line with a value that we do not read, which may be a secret; "
                "with each flag on a line of its own, none need be copied"
            )
        raise NoPatchError(f"we found no place for {subject} where it would change that server, and nothing else")

    def _if_right(self, text: str, index: int, goal: Goal) -> Reading | None:
        before = self.reading
        try:
            after = Reading.of(self.file, text)
            if not after.keeps_the_rest(before, index):
                return None
        except (InputError, LookupError):
            return None
        for each, (new, old) in enumerate(zip(after.launches, before.launches, strict=True)):
            is_left_alone = each != index and _server(new) == _server(old)
            if not (is_left_alone or (each in self.chosen and goal(new, old))):
                return None
        return after


def _gaining(field: str, key: str, value: object) -> Goal:
    """One of the launch's mappings gains that entry, and nothing else changes."""

    def goal(after: Launch, before: Launch) -> bool:
        changes: dict[str, Any] = {field: {**(getattr(before, field) or {}), key: value}}
        return _server(after) == _server(replace(before, **changes))

    return goal


def _server(launch: Launch) -> object:
    mounts = {target: os.path.realpath(source) for target, source in (launch.mounts or {}).items()}
    volumes = {target: (each.name, each.keys) for target, each in launch.config_maps.items()}
    return launch.program, [each.words for each in launch.arguments], launch.variables, mounts, volumes, launch.gpus


def _last_value(argument: Argument) -> str:
    return argument.words[-1].rpartition("=")[2]
