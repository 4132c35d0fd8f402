"""The plugins' log."""

import logging


class Log:
    """Says each thing once, though every layer of a model asks it to."""

    def __init__(self, engine: str) -> None:
        self._logger = logging.getLogger(f"{engine}.moe_autotune")  # under vLLM's logger, which alone has a handler
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._say(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def _say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._logger.log(level, "%s", " ".join(message.split()))
