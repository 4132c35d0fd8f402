"""The text that stands where a model or a config is expected: a job, a script, a manifest, a Compose file or a log."""

import io
import os
import re
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import decode_text, exists, read_error
from moe_autotune.core.units import format_bytes
from moe_autotune.readers.files.documents import MAX_JSON_BYTES, MAX_YAML_BYTES, only_mapping, parse_json, parse_yaml
from moe_autotune.readers.files.presets import find_preset, is_file, local_path
from moe_autotune.readers.log.opening import HEAD_BYTES, is_log
from moe_autotune.server.start_log import StartLog

STANDARD_INPUT = "-"

_YAML_SUFFIXES = (".yaml", ".yml")
_HELM = re.compile(r"\{\{[^{}]{0,200}(\.(Values|Release|Chart)\b|\b(include|toYaml) )")  # a chat template has {{ too
_FIRST_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_YAML_START = re.compile(r"---|%YAML|[\w\"'][\w\"' .-]{0,100}:(\s|$)")


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    text: str
    path: Path | None = None  # None if it cannot be read a second time
    choice: str = ""  # which of its serve commands is meant
    saved_text: str = ""  # with its line endings as they are
    log: StartLog | None = None  # in the place of its text, if it is a server's log

    @property
    def _first_line(self) -> str:
        found = _FIRST_LINE.search(self.text)
        return found[1] if found else ""

    @property
    def _suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def is_json(self) -> bool:
        return self._suffix not in _YAML_SUFFIXES and (self._suffix == ".json" or self._first_line.startswith("{"))

    @cached_property
    def documents(self) -> list[Any] | None:
        """What it holds as YAML or JSON; None for a script or a log."""
        if self.log:
            return None
        if self.is_json:
            return [parse_json(self.text, self.name)]
        if len(self.text) > MAX_YAML_BYTES:
            limit = format_bytes(MAX_YAML_BYTES)
            raise InputError(f"{self.name} is larger than the limit of {limit}. Is it the right file?")
        if self._suffix not in _YAML_SUFFIXES and not _YAML_START.match(self._first_line):
            return None
        if _HELM.search(self.text) and "apiVersion" in self.text:
            raise InputError(f"{self.name} is a Helm template. Give the output of `helm template`.")
        return parse_yaml(self.text, self.name)

    @property
    def mappings(self) -> list[dict[str, Any]]:
        return [document for document in self.documents or () if isinstance(document, dict)]

    @property
    def has_settings(self) -> bool:
        """Whether it is a job or a model, and no log, script, manifest or Compose file."""
        has_containers = any("apiVersion" in each or isinstance(each.get("services"), dict) for each in self.mappings)
        return self.documents is not None and not has_containers

    @property
    def settings(self) -> dict[str, Any]:
        return only_mapping(self.documents or [], self.name)


def read_standard_input(choice: str = "") -> Source:
    source = _read(sys.stdin.buffer, "standard input", MAX_JSON_BYTES, choice) if sys.stdin else None
    if source is None or not (source.log or source.text.strip()):
        raise InputError("Standard input is empty. Pipe in a serve command, a script, a manifest or a log.")
    return source


def open_config(name: str, base_dir: Path) -> Source:
    """A file or a job preset."""
    if source := _open_file(name, base_dir):
        return source
    return _open(find_preset("jobs", name) or local_path(name, base_dir))


def open_in_place_of_model(name: str, base_dir: Path) -> Source | None:
    """None if the name is left to the model's reader."""
    if name.lower().endswith(_YAML_SUFFIXES):
        return _open(local_path(name, base_dir))
    if preset := find_preset("jobs", name):
        return _open(preset)
    if name.lower().endswith((".sh", ".bash", ".log")):
        return _open(local_path(name, base_dir))
    source = _open_file(name, base_dir)
    is_model_config = source and source.path and source.is_json and '"apiVersion"' not in source.text
    return None if is_model_config else source


def _open_file(name: str, base_dir: Path) -> Source | None:
    """`NAME#CHOICE` picks one of several serve commands."""
    file_name, _, choice = name.rpartition("#")
    for path, chosen in ((local_path(name, base_dir), ""), (local_path(file_name, base_dir), choice)):
        if exists(path) and not path.is_dir():
            return _open(path, chosen)
    return None


def _open(path: Path, choice: str = "") -> Source:
    max_bytes = MAX_YAML_BYTES if path.suffix.lower() in _YAML_SUFFIXES else MAX_JSON_BYTES
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise read_error(path, error) from None
    with file:
        source = _read(file, str(path), max_bytes, choice, os.fstat(file.fileno()).st_size)
    is_lasting = is_file(path) and not path.is_relative_to("/dev") and not source.log
    return replace(source, path=path) if is_lasting else source


def _read(stream: BinaryIO, name: str, max_bytes: int, choice: str, size_bytes: int = 0) -> Source:
    # Unlike a pipe, this can look ahead.
    buffered: io.BufferedReader = io.BufferedReader(stream, HEAD_BYTES)  # type: ignore[arg-type]
    if is_log(name, buffered.peek()):
        from moe_autotune.readers.log.reader import read_log_bytes  # here, because most plans have no log

        return Source(name, "", log=read_log_bytes(buffered, name, choice, size_bytes))
    data = buffered.read(max_bytes + 1)
    saved_text = decode_text(data, name, max_bytes, keeps_line_ends=True)
    return Source(name, decode_text(data, name, max_bytes), choice=choice, saved_text=saved_text)
