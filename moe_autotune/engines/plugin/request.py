"""What the server's variables ask of a plugin. A bad value costs what it asked for, and never the start."""

import os
from pathlib import Path

from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.errors import InputError
from moe_autotune.core.variables import WORKSPACE_VARIABLE
from moe_autotune.engines.plugin.log import Log
from moe_autotune.server.pieces import Bound, parse_bound


def read_bound(log: Log) -> Bound | None:
    try:
        return parse_bound(os.environ.get(WORKSPACE_VARIABLE, ""))
    except InputError as error:  # whoever set it wanted a bound, and the server may not start without one
        log.warning(f"moe-autotune takes auto as the bound. {error}")
        return Bound()


def read_caches(variable: str, source: str, subfolder: str, log: Log) -> CacheSet:
    """Read at start-up, while all ranks start together: by the first call, a new tune may have replaced a file."""
    try:
        path = Path(source).expanduser()
        is_export = (path / subfolder).is_dir()
        caches = CacheSet.load(path / subfolder if is_export else path)
    except (InputError, OSError, RuntimeError) as error:
        log.warning(f"moe-autotune cannot use {variable}: {error}")
        return CacheSet.of()
    for damage in caches.damage.values():
        log.warning(f"moe-autotune skips a cache: {damage}")
    return caches
