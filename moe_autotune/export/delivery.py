"""Whether a server's variables make it read an export."""

import os
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from moe_autotune.errors import InputError
from moe_autotune.export.exporter import Exporter
from moe_autotune.export.provenance import Provenance
from moe_autotune.export.stored import Stored
from moe_autotune.readers.values import key_name

_OFF = ("", "0", "false", "no", "off")


def undelivered(
    exporter: Exporter, stored: Stored, variables: Mapping[str, str], flags: Sequence[str]
) -> Iterator[str]:
    """Why the server would certainly not read the exporter's files. `flags` are those that we do not read."""
    for name in exporter.ignored_under:
        if name.startswith("--") and key_name(name) in map(key_name, flags):
            yield f"With {name}, the engine ignores the {exporter.name} export. Leave it out."
        if variables.get(name, "").strip().lower() not in _OFF:
            yield f"With {name}={variables[name]}, the engine ignores the {exporter.name} export. Unset it."
    variable = exporter.folder_variable
    folder = _named_folder(variable, variables)
    if folder and not _holds_export(folder, stored):
        yield (
            f"{variable} is {folder}, which is neither this export nor a copy of it. "
            f"Set it to {os.path.realpath(stored.path)}."
        )


def unconfirmed(exporter: Exporter, stored: Stored, variables: Mapping[str, str]) -> str | None:
    """What to say where nothing shows whether the server will read them."""
    variable = exporter.folder_variable
    if variable is None or _named_folder(variable, variables):
        return None
    wanted = f"the server reads the {exporter.name} export only if it is {os.path.realpath(stored.path)}"
    if variables.get(variable, "").strip():
        return f"{variable} depends on a variable that is not set here, and {wanted}."
    return f"Neither the serve command nor this environment sets {variable}, and {wanted}."


def _named_folder(variable: str | None, variables: Mapping[str, str]) -> Path | None:
    value = variables.get(variable or "", "").strip()
    expanded = string.Template(value).safe_substitute({**variables, "PWD": str(Path.cwd())})
    if not expanded or "$" in expanded:
        return None
    return Path(os.path.expanduser(expanded))  # noqa: PTH111 - unlike Path.expanduser, it never raises


def _holds_export(folder: Path, stored: Stored) -> bool:
    try:
        if os.path.realpath(folder) == os.path.realpath(stored.path):
            return True
        return Provenance.load(folder) == stored.export and not Stored.load(folder).damage
    except (InputError, ValueError):
        return False
