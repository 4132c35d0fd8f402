"""How Compose fills in variables, reads their files, and splits a command. It is no shell, and differs from one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text
from moe_autotune.readers.files.documents import ASK_COMPOSE, MAX_YAML_BYTES
from moe_autotune.readers.files.presets import is_file
from moe_autotune.readers.launch.containers import as_text
from moe_autotune.readers.launch.marks import emptied, unset
from moe_autotune.readers.launch.serve_command import Usage

_DOLLAR = re.compile(r"\$(\$|\{|[A-Za-z_]\w*)")
_REFERENCE = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.DOTALL)
_ENTRY = re.compile(
    r"""(?:export[ \t]+)?([\w.-]+)[ \t]*(?:[=:][ \t]*(?:'([^'\\]*)'|"((?:[^"\\]|\\.)*)"|(?!["'])([^\n]*)))?""",
    re.DOTALL,
)
_BETWEEN_ENTRIES = re.compile(r"(\s|#.*)*")
_PART = re.compile(r"""([^\s'"\\;&|<>()`]+)|\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)"|(\s+)""", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t"}


@dataclass(frozen=True)
class Filler:
    variables: Mapping[str, str]  # Compose's own, from `.env` and from the user
    usage: Usage

    def filled(self, value: object) -> str:
        """With `${NAME:-default}` and the like filled in. `$$` is a dollar sign, for a shell in the container."""
        text, parts, position = as_text(value), [], 0
        while dollar := _DOLLAR.search(text, position):
            parts.append(text[position : dollar.start()])
            position = _closing_brace(text, dollar.end()) if dollar[1] == "{" else dollar.end()
            reference = text[dollar.end() : position - 1] if dollar[1] == "{" else dollar[1]
            parts.append("$" if reference == "$" else self._value(reference))
            self.usage.spend(len(parts[-1]))
        return "".join(parts) + text[position:]

    def dotenv(self, path: Path, earlier: Mapping[str, str] | None = None) -> dict[str, str] | None:
        """The variables in a file of `NAME=VALUE` lines; None if it is not there."""
        if not is_file(path):
            return None
        text, position = read_text(path, MAX_YAML_BYTES), 0
        found: dict[str, str] = {}
        while (gap := _BETWEEN_ENTRIES.match(text, position)) and gap.end() < len(text):
            if not (entry := _ENTRY.match(text, gap.end())):
                line = text.count("\n", 0, gap.end()) + 1
                raise InputError(f"line {line} of {path.name} is no plain NAME=VALUE. {ASK_COMPOSE}")
            name, literal, quoted, bare = entry.groups()
            position = entry.end()
            if literal is not None:
                found[name] = literal
            elif quoted is not None or bare is not None:
                value = _unescaped(quoted.replace("\\$", "$$")) if bare is None else bare.partition(" #")[0].strip()
                self.usage.spend(len(found) // 10)
                found[name] = Filler({**(earlier or {}), **found, **self.variables}, self.usage).filled(value)
            elif name in self.variables:
                found[name] = self.variables[name]
        return found

    def _value(self, reference: str) -> str:
        if not (parts := _REFERENCE.fullmatch(reference)):
            raise InputError("Compose takes only ${NAME}, or that with :-, :+ or :? in it. For a shell, write $${...}.")
        name, colon, action, alternative = parts.groups()
        self.usage.names.add(name)
        value = self.variables.get(name, unset(name))
        is_set = bool(emptied(value)) if colon else name in self.variables
        if action == ("+" if is_set else "-"):
            return self.filled(alternative)
        return "" if action == "+" else value


def split_command(text: str) -> list[str]:
    """A backslash joins no lines: it makes the space or the line break after it a part of a word."""
    words: list[str] = []
    position = 0
    is_open = False
    while part := _PART.match(text, position):
        position = part.end()
        ordinary, escaped, single, double, gap = part.groups()
        if not (gap or is_open):
            words.append("")
        if not gap:
            words[-1] += ordinary or single or _unescaped(part[0] if escaped else double or "")
        is_open = not gap
    if text[position : position + 1] in ("'", '"'):
        raise InputError("a command has a quote that is never closed. Close it.")
    return words  # like Compose, it drops all from a shell's operator on


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text, flags=re.DOTALL)


def _closing_brace(text: str, position: int) -> int:
    depth = 1
    for brace in re.finditer("[{}]", text[position:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return position + brace.end()
    raise InputError("a ${ is never closed. Close it.")
