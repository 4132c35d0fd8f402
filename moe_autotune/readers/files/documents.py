"""YAML and JSON files, within limits on size and depth."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.files import read_text
from moe_autotune.core.units import KIB, MIB
from moe_autotune.core.values import key_name, printable, shown
from moe_autotune.readers.files.yaml_numbers import Loader

MAX_YAML_BYTES = 256 * KIB
MAX_JSON_BYTES = 16 * MIB  # configs that list every expert's precision reach 3 MiB
MAX_DEPTH = 32
MAX_YAML_VALUES = 50_000  # with aliases expanded
ASK_COMPOSE = "Give the output of `docker compose config`."

_LONG_NUMBER = re.compile(r"[+-]?\d[\d_.:]{200,}")


def load_yaml(path: Path, *, may_be_empty: bool = False) -> dict[str, Any]:
    """The mapping in a YAML file."""
    documents = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    return only_mapping(documents or [{}] * may_be_empty, path)


def parse_yaml(text: str, where: object) -> list[Any]:
    """Each document in the text that is not empty."""
    text = text.replace("\xa0", " ")  # web pages put in no-break spaces
    try:
        _check_events(yaml.parse(text, Loader), where)
        return [document for document in yaml.load_all(text, Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where} is not valid YAML{line}: {printable(str(error.problem))}. Mend it there.") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a tag on a bad scalar
        raise InputError(f"{where} is not valid YAML: {printable(str(error))}") from None


def only_mapping(documents: list[Any], where: object) -> dict[str, Any]:
    if len(documents) > 1:
        raise InputError(f"{where} holds {len(documents)} YAML documents, with --- between them. Keep one.")
    return _mapping(documents[0] if documents else None, where)


def load_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(read_text(path, MAX_JSON_BYTES), path)


def parse_json(text: str, where: object) -> dict[str, Any]:
    """A JSON object. A bare `Infinity`, which some model configs hold, is allowed."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{where} is not valid JSON at {place}: {error.msg}. Mend it, or fetch it again.") from None
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError:
        raise InputError(f"{where} holds a number with thousands of digits. Is it the right file?") from None
    return _mapping(document, where)


def known_keys(mapping: Mapping[Any, Any], known: Iterable[str], where: object) -> dict[str, Any]:
    """The mapping with its keys in lower case and with underscores. Refuses any that is not known, or is repeated."""
    known, result = tuple(known), {}
    for key, value in mapping.items():
        name = key_name(key)
        if name not in known:
            raise InputError(f"Unknown key {shown(key)} in {where}. {suggestion(name, known)}")
        if name in result:
            raise InputError(f"{name} is given twice in {where}. Keep one.")
        result[name] = value
    return result


def _mapping(document: object, where: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise InputError(f"{where} must hold keys and their values, but it is {shown(document)}.")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    if level:
        raise _too_deep(where)
    return {str(key): value for key, value in document.items()}


def _too_deep(where: object) -> InputError:
    return InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Is it the right file?")


class _Collection:
    """A list or mapping that the parser is inside."""

    def __init__(self, anchor: str | None, values_before: int, is_mapping: bool) -> None:
        self.anchor, self.values_before = anchor, values_before
        self.keys: set[str] | None = set() if is_mapping else None
        self.children = 0

    def repeats_key(self, event: yaml.NodeEvent) -> bool:
        """Count the next child, and say whether it is a key that came before."""
        self.children += 1
        if self.keys is None or not self.children % 2 or not isinstance(event, yaml.ScalarEvent):
            return False
        repeated = event.value in self.keys
        self.keys.add(event.value)
        return repeated


def _check_events(events: Iterable[Any], where: object) -> None:
    """Refuse deep nesting, alias bombs and repeated keys from the parser's events, before anything is built."""
    open_collections: list[_Collection] = []
    anchored_values: dict[str | None, int] = {}
    values = 0
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            closed = open_collections.pop()
            anchored_values[closed.anchor] = values - closed.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        if (tag := getattr(event, "tag", None)) in ("!reset", "!override"):
            raise InputError(f"{where} has {tag}, so Compose merges it with another file. {ASK_COMPOSE}")
        if open_collections and open_collections[-1].repeats_key(event):
            line = event.start_mark.line + 1  # type: ignore[union-attr]
            raise InputError(f"{where} gives {shown(vars(event)['value'])} a second time at line {line}. Keep one.")
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append(_Collection(event.anchor, values, isinstance(event, yaml.MappingStartEvent)))
            anchored_values[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.ScalarEvent) and _LONG_NUMBER.fullmatch(event.value):
            raise InputError(f"{where} holds a number of over 200 digits. Is it the right file?")
        values += anchored_values.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise _too_deep(where)
        if values > MAX_YAML_VALUES:
            raise InputError(f"{where} holds over {MAX_YAML_VALUES:,} values, the limit, with its aliases expanded.")
