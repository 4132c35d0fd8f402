"""Which of a serve command's values may be stored: those of the settings that we read, and no other."""

import json
import re
from collections.abc import Mapping
from typing import Any

from moe_autotune.core.environment import ALLOCATOR_VARIABLES
from moe_autotune.core.values import key_name
from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.catalog import ENGINES
from moe_autotune.engines.value_kinds import decoded
from moe_autotune.planning.launch import Argument
from moe_autotune.readers.launch.quoting import ASSIGNMENT
from moe_autotune.readers.settings import PARTS_READ, UNREAD_CONTENT

HIDDEN = "<hidden>"

# These say where an engine looks for tuned files, or whether it does. `verify` reads them.
VERIFIED_VARIABLES = (
    *(name for engine in ENGINES.values() for name in engine.flags.verified_variables),
    *(KERNELS_VARIABLE, ENTRIES_VARIABLE),
)
# A plan depends on the values of these.
PLANNED_VARIABLES = frozenset(
    (
        *ALLOCATOR_VARIABLES,
        WORKSPACE_VARIABLE,
        *(name for engine in ENGINES.values() for names in engine.flags.variables.values() for name in names),
    )
)
_READ_VARIABLES = frozenset(
    (
        *VERIFIED_VARIABLES,
        *PLANNED_VARIABLES,
        CACHE_VARIABLE,
        *filter(None, (engine.cutlass.fused_finalize_variable for engine in ENGINES.values())),
    )
)
_ENGINE_PREFIXES = "|".join(prefix for engine in ENGINES.values() for prefix in engine.flags.variable_prefixes)
_ENGINE_VARIABLE = re.compile(rf"({_ENGINE_PREFIXES}|FLASHINFER|TRITON|PYTORCH|MOE_AUTOTUNE)_\w+")
# These differ from node to node, or change often, and steer no kernel.
_ADDRESS_OR_KEY = re.compile(
    r"_(HOST|IP|PORT|ADDR|ADDRESS|URL|ENDPOINT|(?<!PER_)RANK|AUTH)(_|$)|SECRET|PASSW|CREDENTIAL|_(?<!PER_)(TOKEN|KEY)$"
)
# No longer than the engines' short flags, since `-pVALUE` holds a value.
_FLAG_NAME = re.compile(r"--[\w.+-]+|-[A-Za-z]{1,4}(\.[\w.+-]+)?|-O\d")


def is_kept_variable(name: str, value: str) -> bool:
    """Whether it may steer an engine's kernels or its memory. A timed layer gets it, and no file its value."""
    return bool(_ENGINE_VARIABLE.fullmatch(name)) and not _ADDRESS_OR_KEY.search(name) and "://" not in value


def is_read_variable(name: str, value: str) -> bool:
    return name.upper() in _READ_VARIABLES and "://" not in value


def is_flag_name(text: str) -> bool:
    """Whether it names a flag, and holds no value."""
    return bool(_FLAG_NAME.fullmatch(text))


def storable_words(argument: Argument) -> tuple[str, ...]:
    """With `HIDDEN` in the place of each value that we do not read."""
    first, *values = argument.words
    if assignment := ASSIGNMENT.fullmatch(first):
        return (first if is_read_variable(*assignment.groups()) else f"{assignment[1]}={HIDDEN}",)
    if not first.startswith("-"):
        return (storable_value(argument.key, first),)
    flag, equals, attached = first.partition("=")
    if not (argument.key or is_flag_name(flag)):
        return (HIDDEN,) * len(argument.words)
    part = flag.partition(".")[2].partition(".")[0]
    is_unread_part = part and argument.key in PARTS_READ and key_name(part) not in PARTS_READ[argument.key]
    key = "" if is_unread_part else argument.key
    shown = [storable_value(key, value, is_part=bool(part)) for value in ([attached] if equals else values)]
    return (f"{flag}={shown[0]}",) if equals else (flag, *shown)


def storable_value(key: str, value: Any, *, is_part: bool = False) -> Any:
    """A setting's value, less what we do not read of it. A URL can hold a password or a signature."""
    if key in ("", "env", "server_args", *UNREAD_CONTENT):
        return HIDDEN
    if key in PARTS_READ and not is_part:
        return _read_parts(value, key)
    return HIDDEN if "://" in str(value) else value


def _read_parts(value: Any, key: str) -> Any:
    parts = decoded(value)
    if not isinstance(parts, Mapping):
        return value if isinstance(parts, int) else HIDDEN  # a bare level of compilation
    read = {name: part for name, part in parts.items() if key_name(name) in PARTS_READ[key] and "://" not in str(part)}
    if len(read) == len(parts):
        return value
    return json.dumps(read) if isinstance(value, str) else read
