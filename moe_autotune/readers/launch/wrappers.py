"""The words that come before a server's program: shells, `env`, Docker and their like."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from moe_autotune.readers.launch.command_line import find_launcher

_SHELL = re.compile(r"(--entrypoint=)?(\S*/)?(ba|da|z|a)?sh")
_STARTERS = {"exec", "nohup", "env", "sudo", "srun", "sbatch", "timeout", "setsid", "nice", "numactl", "taskset"}
_COMMAND_OPTION = re.compile(r"-[a-z]*c[a-z]*")


class InnerScript(NamedTuple):
    wrapper: Sequence[str]  # the words before it
    text: str
    words: list[str]  # its $0, and its arguments


def inner_script(words: Sequence[str]) -> InnerScript | None:
    """The string that `sh -c` runs, or a whole serve command that is handed to ssh, tmux or the like."""
    has_shell = False
    for index, word in enumerate(words):
        if has_shell and _COMMAND_OPTION.fullmatch(word):
            text, *rest = [each for each in words[index + 1 :] if each != "--"] or [""]
            return InnerScript(words[:index], text, rest or [""])
        is_variable = word.startswith("--env=") or words[index - 1] in ("-e", "--env", "env")
        if _is_serve_line(word) and not is_variable:
            return InnerScript(words[:index], word.removeprefix("--wrap="), ["sh"])
        if word == "serve" or word.startswith("--model"):  # what follows is the engine's
            break
        has_shell = has_shell or bool(_SHELL.fullmatch(word))
    return None


def script_index(words: Sequence[str]) -> int | None:
    """Where the name stands of a script that the words run."""
    programs: list[str] = []
    for index, word in enumerate(words):
        if re.match(r"-|\d+\w?$|\w+=", word):
            continue
        if _SHELL.fullmatch("".join(programs[-1:])) or (word.endswith(".sh") and _STARTERS.issuperset(programs)):
            return index
        if word == "serve":
            break
        programs.append(word)
    return None


def _is_serve_line(word: str) -> bool:
    words = re.sub(r"[;&|\"']|^--wrap=", " ", word).split()
    starts = (words[index : index + 2] for index in range(len(words) - 1))
    return any(find_launcher(pair) for pair in starts if not pair[0].startswith("--"))
