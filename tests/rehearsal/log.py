"""The stand-in's log, as tests read it."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

# Any other kind of entry is something that CUDA would refuse, or that would leave a graph wrong.
ORDINARY_KINDS = {"context", "load", "build", "build in a GPU's process"}


class Entry(NamedTuple):
    pid: int
    kind: str
    detail: str


class Log:
    def __init__(self, path):
        self.path = path

    def entries(self, kind=None):
        entries = []
        for line in self.path.read_text().splitlines():
            pid, rest = line.split(" ", 1)
            entries.append(Entry(int(pid), *rest.split(": ", 1)))
        return [entry for entry in entries if kind in (None, entry.kind)]

    def complaints(self):
        return [f"{entry.kind}: {entry.detail}" for entry in self.entries() if entry.kind not in ORDINARY_KINDS]


@contextlib.contextmanager
def recorded_log(folder):
    """The log of this process within the block, and of the processes that it starts there."""
    log = Log(folder / "stand-in.log")
    log.path.write_text("")
    with mock.patch.dict(os.environ, REHEARSE_LOG=str(log.path)):
        yield log


@contextlib.contextmanager
def clean_log(folder):
    """As `recorded_log`, and fails on any complaint, even one that the product caught and went on from."""
    with recorded_log(folder) as log:
        yield log
    assert not log.complaints(), f"the stand-in complained: {sorted(set(log.complaints()))}"
