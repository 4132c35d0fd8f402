"""The stand-in's record of the kernels that ran, which has a line for each replay of a graph too."""

import json
from typing import NamedTuple


class Launch(NamedTuple):
    pid: int
    name: str
    settings: dict


def read_launches(path, start_bytes=0):
    with path.open() as file:
        file.seek(start_bytes)
        return [_parse(line) for line in file if line.endswith("\n")]  # a server may be writing the last


def _parse(line):
    pid, _, name, *settings = line.rstrip().split(" ", 3)
    return Launch(int(pid), name, json.loads(settings[0]) if settings else {})
