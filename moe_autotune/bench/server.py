"""One turn: start a side's server, put it under each load, read its log, and stop it."""

import contextlib
import http.client
import json
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.bench import evidence
from moe_autotune.bench.answers import ANSWER_TOKENS, PROMPTS
from moe_autotune.bench.commands import HOST, STORE_SUBFOLDER, TUNER_SUBFOLDERS, ServerCommand
from moe_autotune.bench.evidence import ServerError
from moe_autotune.bench.loads import MAX_LOADS, describe_load
from moe_autotune.bench.process import Process, running
from moe_autotune.bench.record import Reading, Side, Turn
from moe_autotune.core.files import exists
from moe_autotune.core.units import format_duration
from moe_autotune.engines.bench import Drive, Load

_LEAST_POLL_S, _MOST_POLL_S = 0.02, 1.0
_WARM_UP_SEED = 1_000_000  # beyond those of any round
_ANSWER_S = 120.0
_DYING_S = 5.0  # for a server whose engine has crashed to say so


class BudgetSpentError(Exception):
    """The time budget is spent."""


@dataclass(frozen=True, kw_only=True)
class _Server:
    process: Process
    command: ServerCommand  # with its side's changes
    port: int
    api_key: str

    def ask(self, path: str, body: object = None) -> Any:
        """Its JSON answer, or True for an empty one. None if it gives none."""
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection(HOST, self.port, timeout=_ANSWER_S)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException, ValueError):
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return json.loads(response.read() or "true") if response.status == http.client.OK else None
        return None


@dataclass(frozen=True, kw_only=True)
class Turns:
    """Takes the turns of one benchmark."""

    command: ServerCommand
    sides: Sequence[Side]
    loads: Sequence[Load]
    folder: Path  # for what the servers cache. It is ours alone, and is removed afterwards.
    step_timeout_s: float
    end_s: float  # by the monotonic clock
    note: Callable[[str], object]
    cold_sides: set[int]  # those whose next start first runs each load unmeasured, to compile its kernels

    def take(self, index: int, round_index: int) -> tuple[Turn, Sequence[str]]:
        """With its greedy answers. Raises `ServerError` or `BudgetSpentError`."""
        command, folder = self.command.as_side(self.sides[index]), self.folder / f"side-{index}"
        _reset_tuner(command, folder)
        port, api_key, began_s = _free_port(), secrets.token_hex(16), time.monotonic()
        with running(command.server_line(folder, port, api_key), self.folder) as process:
            server = _Server(process=process, command=command, port=port, api_key=api_key)
            self._wait(server, lambda: server.ask("/health"), "start")
            start_s = time.monotonic() - began_s
            self.note(f"  started in {format_duration(start_s)}")
            if index in self.cold_sides:
                self.note("  warming up, once for each load")
                for seed, load in enumerate(self.loads, _WARM_UP_SEED):
                    self._drive(server, load, seed)
                self.cold_sides.remove(index)
                self.note("  measuring")
            # The sides of a round get the same prompts. No two loads do, or the prefix cache would serve them.
            seeds = range(round_index * MAX_LOADS, (round_index + 1) * MAX_LOADS)
            readings = tuple(self._drive(server, load, seed) for load, seed in zip(self.loads, seeds, strict=False))
            turn = Turn(side=index, start_s=round(start_s, 1), readings=readings)
            turn = evidence.with_proof(turn, command, process.log, self.sides)
            return turn, () if turn.has_dummy_weights else _greedy_answers(server)

    def _drive(self, server: _Server, load: Load, seed: int) -> Reading:
        path = self.folder / "client.json"
        drive = Drive(
            load=load, seed=seed, url=f"http://{HOST}:{server.port}", api_key=server.api_key, result_path=path
        )
        try:
            with running(server.command.client_line(drive), self.folder) as client:
                self._wait(server, lambda: client.status is not None, f"finish {describe_load(load)}")
                reading = _reading(path, load) if client.status == 0 else None
                if reading is None:
                    raise self._why_unfinished(server, client, load)
        finally:
            path.unlink(missing_ok=True)  # SGLang's has all of the server's settings
        self.note(f"  {describe_load(load)}: {reading.output_tokens_per_s:,.1f} output tokens/s")
        return reading

    def _why_unfinished(self, server: _Server, client: Process, load: Load) -> ServerError:
        deadline_s = time.monotonic() + _DYING_S
        while server.process.status is None and time.monotonic() < deadline_s:
            time.sleep(_LEAST_POLL_S)
        if server.process.status is not None:
            return evidence.explain_end(server.command, server.process, f"finish {describe_load(load)}")
        return evidence.explain_client(server.command, client, describe_load(load))

    def _wait(self, server: _Server, is_done: Callable[[], object], task: str) -> None:
        began_s = time.monotonic()
        while not is_done():
            if server.process.status is not None:
                raise evidence.explain_end(server.command, server.process, task)
            if time.monotonic() > self.end_s:
                raise BudgetSpentError
            waited_s = time.monotonic() - began_s
            if waited_s > self.step_timeout_s:
                raise evidence.explain_hang(server.command, server.process, task, self.step_timeout_s)
            time.sleep(min(_LEAST_POLL_S + waited_s / 10, _MOST_POLL_S))


def _reading(path: Path, load: Load) -> Reading | None:
    """Both engines' clients use these keys. None unless every request was answered."""
    try:
        record = json.loads(path.read_bytes())
        reading = Reading(
            output_tokens_per_s=float(record["output_throughput"]),
            first_token_ms=float(record["mean_ttft_ms"]),
            per_token_ms=float(record["mean_tpot_ms"]) or None,
        )
        is_whole = record["completed"] == load.requests
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return reading if is_whole and reading.output_tokens_per_s > 0 and reading.first_token_ms > 0 else None


def _greedy_answers(server: _Server) -> list[str]:
    """One at a time, so that no answer depends on its batch."""
    try:
        request = {"model": server.ask("/v1/models")["data"][0]["id"], "max_tokens": ANSWER_TOKENS, "temperature": 0}
        return [server.ask("/v1/completions", {**request, "prompt": each})["choices"][0]["text"] for each in PROMPTS]
    except (TypeError, LookupError):
        raise ServerError("did not answer a greedy prompt") from None


def _reset_tuner(command: ServerCommand, folder: Path) -> None:
    """FlashInfer's tuner picks anew at each start, or one lucky pick would repeat, and never show as noise.

    A server that is given a store of tactics starts from a copy of it.
    """
    for subfolder in (*TUNER_SUBFOLDERS, *command.engine.bench.tuner_subfolders):
        shutil.rmtree(folder / subfolder, ignore_errors=True)
    given = command.variables.get(command.engine.cutlass.store_variable or "")
    own = folder / STORE_SUBFOLDER
    if given and exists(source := Path(given).expanduser()) and not exists(own):
        shutil.copytree(source, own)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]
