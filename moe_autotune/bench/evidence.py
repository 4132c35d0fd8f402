"""What a server's log proves, and why one did not get through its turn."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moe_autotune.bench.commands import ServerCommand
from moe_autotune.bench.process import Process
from moe_autotune.bench.record import Side, Turn
from moe_autotune.core.errors import InputError
from moe_autotune.core.units import format_duration
from moe_autotune.core.variables import CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.engines.engine import Engine
from moe_autotune.readers.log.quoting import quotable, secrets_in
from moe_autotune.readers.log.reader import read_log_text
from moe_autotune.server.start_log import Phase, StartLog

_OUR_VARIABLES = (CACHE_VARIABLE, ENTRIES_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE)
_HOST_FAULT = re.compile(r"(?i)no space left|quota exceeded|address already in use|EADDRINUSE|too many open files")
_KILLED = 128 + signal.SIGKILL
_LEVEL_HINT = "Check that it logs at the level INFO, and that `moe-autotune verify` passes."


class ServerError(Exception):
    """`failure` follows "the server", and may be stored. `detail` may quote a log, so it is only shown."""

    def __init__(self, failure: str, detail: str = "", *, has_crashed: bool = False) -> None:
        super().__init__(failure)
        self.failure, self.detail, self.has_crashed = failure, detail, has_crashed


def with_proof(turn: Turn, command: ServerCommand, text: str, sides: Sequence[Side]) -> Turn:
    """With what its log says. Raises `ServerError` unless it acted on its own side's changes, and no other's."""
    engine, side, log = command.engine, sides[turn.side], _start_log(text)
    if log is None:
        raise ServerError(f"wrote no log that reads as {engine.title}'s", _LEVEL_HINT)
    kernel = log.kernel if log.kernel in engine.kernel_names else None
    if side.kernel and kernel and kernel != side.kernel:
        raise ServerError(f"ran {kernel}, and not {side.kernel}")
    own = _traceable(engine, side)
    for name, value in own.items():
        if not (_shows(log, name, value) or _is_stood_in_for(engine, log, name)):
            raise ServerError(f"did not act on {name}, by its log", " ".join(log.plugin_warnings) or _LEVEL_HINT)
    foreign = [item for other in sides for item in _traceable(engine, other).items() if item[0] not in own]
    for name, value in foreign:
        # It is the user's own, by a line with no path.
        is_earlier_export = command.variables.get(name) and not log.loaded.get(name)
        if _shows(log, name, value) and not is_earlier_export:
            raise ServerError(
                f"acted on {name} too, by its log, so nothing was compared",
                "Something sets that variable for it, such as a file that its script sources. Take that out.",
            )
    loaded = tuple(name for name in own if name in log.loaded or name == WORKSPACE_VARIABLE)
    return replace(
        turn, kv_cache_tokens=log.kv_cache_tokens, kernel=kernel, loaded=loaded, has_dummy_weights=log.has_dummy_weights
    )


def explain_end(command: ServerCommand, process: Process, task: str) -> ServerError:
    """For a server that ended before it could do that."""
    text = process.log
    log = _start_log(text)
    if log and (failure := log.failure):
        # Another process may have held the GPU, or the host's memory, for just that moment.
        is_bad_luck = failure.phase is Phase.DEVICES or process.status == _KILLED
        is_bad_luck |= bool(_HOST_FAULT.search(failure.line))
        return ServerError(
            f"did not {task}. {failure.explanation.rstrip('.')}",
            f"Its log says: {_quoted(command, failure.line)}",
            has_crashed=not is_bad_luck,
        )
    when = f" {log.phase.words}" if log else ""
    return ServerError(f"did not {task}: it ended{when}, with status {process.status}", _last_words(command, text))


def explain_hang(command: ServerCommand, process: Process, task: str, limit_s: float) -> ServerError:
    log = _start_log(process.log)
    when = f", and was stopped {log.phase.words}" if log else ""
    detail = f"Its log says: {_quoted(command, log.failure.line)}" if log and log.failure else ""
    return ServerError(
        f"did not {task} within {format_duration(limit_s)}{when}", detail or "If it is only slow, raise --step-timeout."
    )


def explain_client(command: ServerCommand, client: Process, load: str) -> ServerError:
    if client.status == 0:
        return ServerError(f"did not answer every request at {load}", "Try shorter lengths, or less concurrency.")
    failure = f"could not be driven: {command.engine.title}'s client ended with status {client.status}"
    return ServerError(failure, _last_words(command, client.log))


def _start_log(text: str) -> StartLog | None:
    try:
        return read_log_text(text)
    except InputError:
        return None


def _traceable(engine: Engine, side: Side) -> dict[str, str]:
    """Those of its variables whose effect a log shows."""
    names = (*_OUR_VARIABLES, engine.tables.folder_variable)
    return {name: value for name, value in side.environment.items() if value and name in names}


def _shows(log: StartLog, name: str, value: str) -> bool:
    paths = log.loaded.get(name)
    return paths is not None and (not paths or any(Path(path).is_relative_to(value) for path in paths))


def _is_stood_in_for(engine: Engine, log: StartLog, name: str) -> bool:
    """Our CUTLASS calls take the bound with no line of their own. Where our kernels run all, no table is looked for."""
    if name == engine.tables.folder_variable:
        return KERNELS_VARIABLE in log.loaded and name not in log.loaded and not log.missing_tables
    return name == WORKSPACE_VARIABLE and CACHE_VARIABLE in log.loaded


def _last_words(command: ServerCommand, text: str) -> str:
    last = text.strip().rpartition("\n")[2]
    return f"Its last line: {_quoted(command, last)}" if last else "It printed nothing."


def _quoted(command: ServerCommand, line: str) -> str:
    return quotable(line, {*command.secrets, *secrets_in(command.variables)})
