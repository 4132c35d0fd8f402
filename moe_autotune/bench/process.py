"""A command that runs under a guardian, so that it ends when we do, however that happens."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from moe_autotune.bench import guardian
from moe_autotune.core.units import MIB

GRACE_S = 20.0  # between asking a server to stop, and killing it
_HALF_BYTES = 4 * MIB  # of a long log's start, and of its end


class Process:
    def __init__(self, guard: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
        self._guard, self._output = guard, output

    @property
    def status(self) -> int | None:
        """None while any process of it runs."""
        return self._guard.poll()

    @property
    def log(self) -> str:
        """All that it has printed, which may hold secrets."""
        descriptor = self._output.fileno()
        end_start = max(os.fstat(descriptor).st_size - _HALF_BYTES, _HALF_BYTES)
        data = os.pread(descriptor, _HALF_BYTES, 0) + os.pread(descriptor, _HALF_BYTES, end_start)
        return data.decode(errors="replace")


@contextlib.contextmanager
def running(line: str, folder: Path) -> Iterator[Process]:
    """Run a line of bash. After the block, none of its processes is left. If we are killed, the folder goes too."""
    command = [sys.executable, "-I", "-S", guardian.__file__, str(folder), str(GRACE_S)]
    with tempfile.TemporaryFile(dir=folder) as output:  # it has no name, so no kill can leave it behind
        guard = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
        assert guard.stdin
        try:
            guard.stdin.write(json.dumps(line).encode() + b"\n")
            yield Process(guard, output)
        finally:
            with guard.stdin:
                with contextlib.suppress(BrokenPipeError):
                    guard.stdin.write(b".")
                was_killed = guard.wait() < 0
            while was_killed and guardian.signal_followers(guard.pid, signal.SIGKILL):
                time.sleep(0.05)
