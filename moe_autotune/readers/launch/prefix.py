"""What `env`, `sudo`, Docker and their like, before a server's program, do to its variables and its files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from moe_autotune.planning.launch import Word
from moe_autotune.readers.files.presets import local_path
from moe_autotune.readers.launch.docker import CONTAINER_TOOLS
from moe_autotune.readers.launch.quoting import ASSIGNMENT, source_of

_REMOTE_TOOLS = (*CONTAINER_TOOLS, "ssh", "kubectl")
_ENV_OPTIONS = ("-e", "--env")
_GIVEN_VARIABLE = re.compile(r"(?:--env=|-e(?=[A-Z]))?([A-Za-z_]\w*)=(.*)", re.DOTALL)


def reaching_variables(prefix: Sequence[str], exported: Mapping[str, str]) -> dict[str, str]:
    """The variables that a program gets after these words. In a container, only those that are named for it."""
    variables = dict(exported)
    outside = variables
    for index, (previous, word) in enumerate(pairwise(["", *prefix])):
        if _starts_afresh(prefix, index):
            outside, variables = variables, {}
        elif assignment := _GIVEN_VARIABLE.fullmatch(word):
            is_option_value = previous.startswith("--") and "=" not in previous and not assignment[1].isupper()
            if not is_option_value:  # as in `--ulimit memlock=-1`
                variables[assignment[1]] = assignment[2]
        elif previous in _ENV_OPTIONS and word in outside:
            variables[word] = outside[word]
        elif (previous in ("-u", "--unset") and "env" in prefix[:index]) or word.startswith("--unset="):
            variables.pop(word.removeprefix("--unset="), None)
    return variables


def inherited_names(prefix: Sequence[str]) -> frozenset[str] | None:
    """Which of its shell's variables a program gets after these words. None for all."""
    if not any(_starts_afresh(prefix, index) for index in range(len(prefix))):
        return None
    return frozenset(word for option, word in pairwise(prefix) if option in _ENV_OPTIONS and word.isidentifier())


def mounted_folders(prefix: Sequence[str], folder: str = ".") -> dict[str, Path] | None:
    """Our paths by the container's. None if the program runs among our own files."""
    if not any(_name(word) in _REMOTE_TOOLS for word in prefix):
        return None
    bound = {target: source for source, target in _mounts(prefix) if source[:1] in ("/", "~", ".")}
    return {target: local_path(source, Path(folder)) for target, source in bound.items()}


def with_variables(prefix: Sequence[str], assignments: Sequence[str], folders: Sequence[str]) -> tuple[str, ...]:
    """The words with those `NAME=VALUE` where they reach the server, and with the folders mounted in its container."""
    words = _without_variables(prefix, {word.partition("=")[0] for word in assignments})
    if not assignments:
        return tuple(words)
    added = list(assignments)
    if (position := _container_options(words)) is not None:
        added = [word for assignment in assignments for word in ("-e", assignment)]
        mounted = {target for _, target in _mounts(words)}
        for folder in folders if words[position - 1] == "run" else ():
            volume = f"{folder}:{folder}"
            if folder not in mounted:
                added += ["-v", Word(volume, source_of(volume), is_ours=True)]
    elif inherited_names(words) is not None or "time" in words:  # an assignment before it makes it no keyword
        position, added = _program_start(words), ["env", *assignments]
    else:
        position = next(index for index, word in enumerate(words) if not ASSIGNMENT.fullmatch(word))
    return (*words[:position], *added, *words[position:])


def _name(word: str) -> str:
    return word.rpartition("/")[2]


def _starts_afresh(prefix: Sequence[str], index: int) -> bool:
    name, following = _name(prefix[index]), prefix[index + 1 : index + 4]
    if name == "sudo":
        return not any(word.startswith(("-E", "--preserve-env")) for word in following)
    return name in _REMOTE_TOOLS or (name == "env" and "-i" in following[:1]) or name == "--cleanenv"


def _mounts(prefix: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each source and target."""
    for previous, word in pairwise(["", *prefix]):
        option, _, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        if option in ("-v", "--volume") and ":" in value:
            source, target, *_ = value.split(":")
            yield source, target
        elif option == "--mount" and value:
            fields = dict(each.partition("=")[::2] for each in value.split(","))
            target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            yield fields.get("source") or fields.get("src", ""), target


def _without_variables(prefix: Sequence[str], names: set[str]) -> list[str]:
    words: list[str] = []
    for word in prefix:
        assignment = _GIVEN_VARIABLE.fullmatch(word)
        follows_option = bool(words) and words[-1] in _ENV_OPTIONS
        name = assignment[1] if assignment else word
        if name not in names or not (assignment or follows_option):
            words.append(word)
        elif follows_option:
            words.pop()
    return words


def _container_options(words: Sequence[str]) -> int | None:
    """Where the options of `docker run` or `docker exec` begin."""
    tools = [index for index, word in enumerate(words) if _name(word) in CONTAINER_TOOLS]
    following = range(tools[0] + 1, len(words)) if tools else ()
    return next((index + 1 for index in following if words[index] in ("run", "exec")), None)


def _program_start(prefix: Sequence[str]) -> int:
    """Where `vllm serve` begins, or the Python that runs the engine's module."""
    if "-m" not in prefix[-3:]:
        return len(prefix) - 2
    position = len(prefix) - 3 + list(prefix[-3:]).index("-m")
    while position > 0 and prefix[position].startswith("-"):
        position -= 1
    return position
