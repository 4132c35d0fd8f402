"""The value of PYTORCH_CUDA_ALLOC_CONF, read as PyTorch's `c10/core/AllocatorConfig.h` reads it."""

import difflib
import re
from collections.abc import Mapping

from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.units import MIB
from moe_autotune.core.values import MAX_BYTES, printable, shown
from moe_autotune.server.allocator import LEAST_SPLIT_MIB, AllocatorOptions

_MAX_CHARACTERS = 4096
_OPTION = re.compile(r"(\w+):(\[[\w:,>]*\]|[\w.+-]+)(?:,|$)", re.ASCII)
_READ = ("expandable_segments", "max_split_size_mb")


def parse_allocator(value: object, variable: str) -> tuple[bool, AllocatorOptions]:
    """Whether expandable segments are on, and the other options. Of a repeated option, the last counts."""
    text = _as_text(value, variable)
    if _OPTION.sub("", text):
        raise _malformed(text, variable)
    options = dict(_OPTION.findall(text))
    for name in options.keys() - set(_READ):
        # Releases add options, so only a near miss is known to be wrong.
        if difflib.get_close_matches(name.lower(), _READ, cutoff=0.8):
            raise InputError(f"{variable} has the unknown option {printable(name)}. {suggestion(name.lower(), _READ)}")
    switch = options.pop("expandable_segments", "False")
    if switch not in ("True", "False"):
        raise InputError(f"expandable_segments in {variable} is {shown(switch)}; PyTorch takes only True or False.")
    if size_mib := options.get("max_split_size_mb"):
        _check_split_size(size_mib, variable)
    return switch == "True", AllocatorOptions(tuple(options.items()), variable)


def _as_text(value: object, variable: str) -> str:
    if value is None:
        return ""
    # Unquoted in YAML, `expandable_segments: True` may have become a mapping.
    if isinstance(value, Mapping) and all(isinstance(item, str | int | float) for item in value.values()):
        value = ",".join(f"{name}:{item}" for name, item in value.items())
    if not isinstance(value, str) or len(value) > _MAX_CHARACTERS:
        raise _malformed(value, variable)
    return "".join(value.split())


def _check_split_size(size_mib: str, variable: str) -> None:
    if not (size_mib.isdigit() and LEAST_SPLIT_MIB <= int(size_mib) <= MAX_BYTES // MIB):
        raise InputError(
            f"max_split_size_mb in {variable} is {shown(size_mib)}; it must be a whole number of MiB, "
            f"from {LEAST_SPLIT_MIB} up and with no unit, such as 512."
        )


def _malformed(value: object, variable: str) -> InputError:
    return InputError(
        f"{variable} is {shown(value)}; it must be NAME:VALUE options with commas between them, "
        "such as max_split_size_mb:512,expandable_segments:True."
    )
