"""What this machine has to spare, within a container's limits."""

import os
import re
from pathlib import Path

from moe_autotune.core.units import KIB, ceil_div

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max", r"\d+")  # the quota and its period; with no limit, only the period
    return min(cores, ceil_div(*quota)) if len(quota) == 2 else cores


def free_host_bytes(cgroup: Path = _CGROUP) -> int | None:
    """What Linux can give without swapping."""
    available = [size * KIB for size in _numbers(Path("/proc/meminfo"), r"MemAvailable: *(\d+)")]
    return min(available + _numbers(cgroup / "memory.max", r"\d+"), default=None)


def _numbers(path: Path, pattern: str) -> list[int]:
    try:
        return [int(number) for number in re.findall(pattern, path.read_text())]
    except OSError:
        return []
