"""YAML and JSON files, within limits on size and depth."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import chain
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
    return {} if may_be_empty and not documents else only_mapping(documents, path)


def parse_yaml(text: str, where: object) -> list[Any]:
    """Each document in the text that is not empty."""
    text = text.replace("\xa0", " ")  # web pages put in no-break spaces
    try:
        _check_events(text, where)
        roots = list(yaml.compose_all(text, Loader))
        _check_nodes(roots, where)
        documents = map(Loader("").construct_document, roots)
        return [document for document in documents if document is not None]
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


def _check_events(text: str, where: object) -> None:
    """Making nodes of the parser's events recurses in C, and an alias then repeats its value."""
    depth = 0
    for event in yaml.parse(text, Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(where)
        if isinstance(event, yaml.ScalarEvent) and _LONG_NUMBER.fullmatch(event.value):
            raise InputError(f"{where} holds a number of over 200 digits. Is it the right file?")


def _check_nodes(roots: list[yaml.Node], where: object) -> None:
    """Refuse alias bombs and repeated keys before anything is built."""
    nodes = list(roots)
    for node in nodes:  # the list grows, with what an alias stands for each time that it is used
        if node.tag in ("!reset", "!override"):
            raise InputError(f"{where} has {node.tag}, so Compose merges it with another file. {ASK_COMPOSE}")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, where)
            nodes += chain.from_iterable(node.value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_VALUES:
            raise InputError(f"{where} holds over {MAX_YAML_VALUES:,} values, the limit, with its aliases expanded.")


def _check_keys(mapping: yaml.MappingNode, where: object) -> None:
    seen = set()
    for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            line = key.start_mark.line + 1
            raise InputError(f"{where} gives {shown(key.value)} a second time at line {line}. Keep one.")
        seen.add(key.value)
