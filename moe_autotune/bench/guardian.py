"""A process that runs one command, and leaves nothing of it behind. It imports nothing of ours.

Its input gives the command, as a line of JSON. A further byte asks it to stop. If the input ends, then its
parent was killed: it stops, and removes the parent's folder too.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

_POLL_S = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def followers(leader: int) -> list[int]:
    """The live processes that are in the leader's session, or descend from one that is."""
    parents, found = {}, {leader}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, _, session = path.read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                parents[int(path.parent.name)] = int(parent)
                found |= {int(path.parent.name)} if int(session) == leader else set()
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return sorted(found - {leader})


def signal_followers(leader: int, number: int) -> bool:
    """Whether there were any."""
    pids = followers(leader)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
    return bool(pids)


def _has_children() -> bool:
    """Reaps those that have ended. Only then is a process's GPU memory sure to be free."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_all(grace_s: float) -> None:
    """The engines free their shared memory if they are asked to stop, so that comes first."""
    signal_followers(os.getpid(), signal.SIGTERM)
    deadline_s = time.monotonic() + grace_s
    while _has_children():
        if time.monotonic() > deadline_s:
            signal_followers(os.getpid(), signal.SIGKILL)
        time.sleep(_POLL_S)


def _guard(folder: str, grace_s: float) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become our children, and not init's
    signalled: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signalled.append(received))
    orders = open(0, "rb", buffering=0)  # noqa: SIM115 - a buffer would hide the byte from select
    line = json.loads(orders.readline())

    # Through a pipe, since every user of the machine can read a process's arguments.
    shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, process_group=0)
    try:
        assert shell.stdin
        with shell.stdin:
            shell.stdin.write(os.fsencode(line))
        while shell.poll() is None and not signalled and not select.select([orders], [], [], _POLL_S)[0]:
            pass
    finally:
        _end_all(grace_s)
    while select.select([orders], [], [], 0)[0]:
        if not orders.read(1):
            shutil.rmtree(folder, ignore_errors=True)
            break
    status = shell.returncode or 0
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1], float(sys.argv[2])))
