"""A routing as users name it: `balanced`, `power-law`, `power-law:1.2`, or a file of recorded expert ids."""

import json
import re
from pathlib import Path

from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, read_text
from moe_autotune.core.problem import MAX_EXPERTS
from moe_autotune.core.units import MIB
from moe_autotune.core.values import key_name, parse_number, parse_text, shown
from moe_autotune.measure.routing import DEFAULT_EXPONENT, Routing
from moe_autotune.readers.files.presets import local_path

MAX_TRACE_BYTES = 8 * MIB
MAX_EXPONENT = 4.0  # by then nearly every token picks the same experts


def read_routing(value: object, base_dir: Path) -> Routing:
    text = parse_text(value, "routing")
    name, _, exponent_text = text.partition(":")
    if key_name(text) == "balanced":
        return Routing(exponent=None)
    if key_name(name) in ("power_law", "powerlaw"):
        exponent = parse_number(exponent_text or DEFAULT_EXPONENT, "The power law's exponent")
        if exponent > MAX_EXPONENT:
            raise InputError(f"The power law's exponent is {exponent:g}; it must be from 0 to {MAX_EXPONENT:g}.")
        return Routing(exponent=exponent)
    path = local_path(text, base_dir)
    if not exists(path):
        raise InputError(f"routing is {shown(text)}; it must be balanced, power-law[:EXPONENT] or a trace file.")
    return Routing(trace=_read_trace(path))


def _read_trace(path: Path) -> tuple[tuple[int, ...], ...]:
    """One token's ids per line (CSV, TSV or JSON Lines), or one JSON list of such lists."""
    text = read_text(path, MAX_TRACE_BYTES).strip()
    if re.match(r"\[\s*\[", text):
        try:
            text = "\n".join(map(str, json.loads(text)))
        except (ValueError, RecursionError):
            raise InputError(f"{path} is not valid JSON. It must be a list with each token's expert ids.") from None
    tokens: list[tuple[int, ...]] = []
    for number, line in enumerate(text.split("\n"), 1):
        words = re.findall(r"""[^\s,;\[\]"']+""", line.partition("# ")[0])
        is_header = not tokens and all(word[0].isalpha() for word in words)
        if words and not is_header:
            tokens.append(tuple(_expert_id(word, path, number) for word in words))
    if not tokens:
        raise InputError(f"{path} holds no expert ids. Write one token's ids on each line.")
    return tuple(tokens)


def _expert_id(word: str, path: Path, line_number: int) -> int:
    try:
        value = float(word)  # numpy.savetxt writes 3 as 3.000e+00
    except ValueError:
        value = -1.0
    if not (value.is_integer() and 0 <= value < MAX_EXPERTS):
        raise InputError(f"Row {line_number} of {path} has {shown(word)}; expert ids are whole numbers from 0 up.")
    return int(value)
