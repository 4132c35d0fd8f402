"""The value of MOE_AUTOTUNE_WORKSPACE, as the plugins and `plan` both read it."""

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import parse_bytes, shown
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.server.pieces import Bound

_OFF = ("", "0", "off", "false", "no", "none")


def parse_bound(text: str) -> Bound | None:
    """None where it is switched off."""
    word = text.strip().strip("\"'").strip()  # Docker's --env-file keeps quotes
    if word.lower() in _OFF:
        return None
    if word.lower() == "auto":
        return Bound()
    try:
        return Bound(parse_bytes(word, WORKSPACE_VARIABLE))
    except InputError:
        raise InputError(f"{WORKSPACE_VARIABLE} is {shown(text)}; it must be auto, or a size such as 4GiB.") from None
