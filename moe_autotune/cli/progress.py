"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from moe_autotune.cli.output import console
from moe_autotune.core.units import format_duration
from moe_autotune.tuning.progress import Progress

_FIRST_LINE_S, _LINE_EVERY_S = 2.0, 10.0


class _ShownProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.console = console(stderr=True)
        self._status, self._began_s = "starting", time.monotonic()

    def status(self, text: str) -> None:
        self._status = f"{self.subject}, {text}" if self.subject else text

    def note(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def line(self) -> str:
        left_s = self.left_s
        left = "" if left_s is None else f", about {format_duration(left_s)} left"
        return f"{self.fraction:4.0%}  {format_duration(time.monotonic() - self._began_s)} so far{left}  {self._status}"

    def bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total=1, completed=self.fraction, width=20), self.line())
        return row


@contextlib.contextmanager
def shown_progress() -> Iterator[Progress]:
    progress, finished = _ShownProgress(), threading.Event()
    if progress.console.is_terminal:
        with Live(get_renderable=progress.bar, console=progress.console, transient=True, redirect_stdout=False):
            yield progress
        return

    def log() -> None:  # on a clock, so that a long build is never silent
        wait_s = _FIRST_LINE_S
        while not finished.wait(wait_s):
            progress.note(progress.line())
            wait_s = _LINE_EVERY_S

    logger = threading.Thread(target=log, daemon=True)
    logger.start()
    try:
        yield progress
    finally:
        finished.set()
        logger.join()
