"""The plugins' log."""

import contextlib
import logging
from collections.abc import Iterator

from moe_autotune.engines.engine import Engine
from moe_autotune.engines.plugin.seams import why_unusable


class Log:
    """Says each thing once, though every layer of a model asks it to."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._logger = logging.getLogger(f"{engine.name}.moe_autotune")  # under vLLM's, which alone has a handler
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._say(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def left_whole(self, kernel: str, reason: str | Exception) -> None:
        """`reason` follows "because", or is the error that our code met in the engine."""
        if isinstance(reason, Exception):
            reason = why_unusable(self.engine, reason)
        self.warning(f"moe-autotune leaves the workspace of {kernel} unbounded, because {reason}.")

    def turned_off(self, subject: str, error: Exception) -> None:
        self.warning(f"moe-autotune is off for {subject}, because {why_unusable(self.engine, error)}.")

    @contextlib.contextmanager
    def unless_changed(self, subject: str) -> Iterator[None]:
        """For entering the engine. An error costs only that subject."""
        try:
            yield
        except Exception as error:  # whatever has changed, the server must still start
            self.turned_off(subject, error)

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._logger.log(level, "%s", " ".join(message.split()))
