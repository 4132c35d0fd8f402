"""The meter: one backend's weights and arena inside a worker, and the measurements taken on them."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from moe_autotune.backends import make_runner
from moe_autotune.backends.space import Candidates, Space
from moe_autotune.core.buckets import even_pieces
from moe_autotune.core.errors import MoeAutotuneError, UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.kernels.synthetic import synthetic_weights
from moe_autotune.kernels.weights import Batch, hidden_dtype
from moe_autotune.measure.accuracy import CheckPool
from moe_autotune.measure.peak_memory import peak_bytes
from moe_autotune.measure.roofline import Roofline, measure_roofline
from moe_autotune.measure.routing import Routing, fresh_routing, routing_turns
from moe_autotune.measure.timing import Call, make_stopwatch
from moe_autotune.measure.trial import WrongResultError
from moe_autotune.planning.fit.buckets import ROUTING_SAMPLES

_CLEAR_LOSER = 1.5  # a first sample this many times the best latency ends a trial
_LIKELY_LOSER = 1.15  # as does this, after one round of the routings
_SCREEN_US = 20_000  # enough timing for one trial, once every routing has had its turn
_LONG_SCREEN_US = 200_000  # enough in any case
_MOST_REPEATS = 20  # a race or a varying order of atomic adds may show in only a few runs
_REPEATING_S = 0.25  # a slower call is repeated less often


@dataclass(frozen=True)
class Workload:
    """What a meter is built for."""

    space: Space
    max_tokens: int
    routing: Routing
    seed: int
    piece_tokens: int | None = None  # larger batches run in even pieces, as they are served
    export_folder: Path | None = None  # that the space's variables name


class Meter:
    def __init__(self, workload: Workload, device: str) -> None:
        """The backend's one-off build, which has no time limit. Then everything is allocated."""
        folder = workload.export_folder
        if folder and not folder.is_dir():  # an engine would quietly run its defaults
            raise UnavailableError(f"the worker's node cannot see {folder}. Give -o a folder that all nodes share")
        self._workload = workload
        self._device = torch.device(device)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            # cuBLAS keeps its workspace for good. Made later, it could be carved from a large freed segment and pin it.
            torch.cuda.current_blas_handle()
        self._runner = make_runner(workload.space, self._device)
        self._problem = self._runner.problem
        self._first_expert = self._problem.first_expert(self._problem.ep_ranks[0])
        self._runner.prepare()
        # Now, so that it can borrow the room of the weights and the workspace.
        room_bytes = self._problem.weight_bytes + self._workspace_bytes(workload.max_tokens)
        self._roofline = measure_roofline(self._problem, self._device, room_bytes)
        self._release_cached()
        self._allocate()
        self._routed_tokens = 0
        draw = functools.partial(fresh_routing, self._problem, workload.routing, seed=workload.seed)
        self._fresh_routing = functools.lru_cache(maxsize=1)(draw)  # a round asks for it once for each tactic
        self._replays: dict[tuple[Tactic, int], Call] = {}
        self._warm: set[tuple[Tactic, int]] = set()

    def _allocate(self) -> None:
        """The weights, then the arena: once, for the largest bucket, so that nothing fragments."""
        problem, device, tokens = self._problem, self._device, self._workload.max_tokens
        weights = synthetic_weights(problem, device, self._workload.seed)
        self._pool = CheckPool(problem, weights, self._first_expert, self._workload.seed, self._runner.roundings())
        self._packed = self._runner.pack(weights, consume=True)
        del weights
        self._release_cached()
        self._workspace = torch.empty(self._workspace_bytes(tokens), dtype=torch.uint8, device=device)
        self._out = torch.empty(tokens, problem.hidden_size, dtype=hidden_dtype(problem), device=device)
        self._routings = torch.empty(ROUTING_SAMPLES, tokens, problem.top_k, dtype=torch.int32, device=device)
        ids = torch.empty_like(self._routings[0])
        self._batch = Batch(torch.empty_like(self._out), ids, torch.empty_like(ids, dtype=torch.float32))
        self._pool.fill(self._batch, 0)
        self._stopwatch = make_stopwatch(device)

    def _release_cached(self) -> None:
        """A freed segment that a smaller tensor is carved from stays reserved whole, so give them back first."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def notes(self) -> list[str]:
        return self._runner.notes(self._workload.max_tokens)

    def roofline(self) -> Roofline:
        return self._roofline

    def candidates(self, tokens: int) -> Candidates:
        if self._workload.space.measures_candidates:
            self._replays.clear()  # the library may replace a buffer that they use
            self._release_cached()
        return self._runner.candidates(tokens)

    def screen(self, tactic: Tactic, tokens: int, best_us: float | None) -> tuple[float, ...]:
        """Check the tactic once, then time it, stopping early if it clearly loses to `best_us`."""
        self._replays.clear()
        self._check(self._call(tactic, tokens), tokens, draw=0)
        self._warm.add((tactic, tokens))
        samples_us: list[float] = []
        while not _enough(samples_us, best_us):
            samples_us.append(self.sample(tactic, tokens, len(samples_us) % ROUTING_SAMPLES))
        return tuple(samples_us)

    def sample(self, tactic: Tactic, tokens: int, turn: int) -> float:
        """One timing. Equal turns get equal routing, so that tactics can be compared in pairs.

        The first `ROUTING_SAMPLES` turns have the routings that `screen` uses, and each later one a fresh routing.
        """
        if any(size != tokens for _, size in self._replays):
            self._replays.clear()  # or the graphs of every size would each hold memory
        self._route(tokens, turn)
        if (tactic, tokens) not in self._replays:
            self._replays[tactic, tokens] = self._capture(tactic, tokens)
            self._stage(tokens)  # a call may overwrite what was staged
        return self._stopwatch.time_us(self._replays[tactic, tokens])

    def verify(self, tactic: Tactic, sizes: tuple[int, ...]) -> int:
        """Check each size directly and then under replay with new inputs. Returns the last size's peak bytes."""
        self._replays.clear()
        for tokens in sizes:
            call = self._call(tactic, tokens)
            self._check(call, tokens, draw=1)
            self._warm.add((tactic, tokens))
            replay = self._stopwatch.capture(call)
            for draw in range(2, 6 if self._device.type == "cuda" else 3):  # races show only now and then
                self._check(replay, tokens, draw)
            del replay  # with whatever memory its graph holds
        if self._problem.deterministic and not self.repeats(tactic, tokens):
            raise WrongResultError(f"at {tokens} tokens, two runs differ, and deterministic results were asked for")
        allocated_bytes = peak_bytes(call, self._device)
        return self._workspace_bytes(tokens) + allocated_bytes + self._runner.borrowed_bytes()

    def repeats(self, tactic: Tactic, tokens: int) -> bool:
        """Whether replays on one input all give the same bits."""
        self._replays.clear()
        self._pool.fill(self._batch.rows(slice(tokens)), draw=0)
        self._stage(tokens)
        replay = self._capture(tactic, tokens)
        end_s = time.monotonic() + _REPEATING_S
        first = _checksums(self._output_of(replay, tokens))
        for _ in range(_MOST_REPEATS):
            if not torch.equal(_checksums(self._output_of(replay, tokens)), first):
                return False
            if time.monotonic() > end_s:
                break
        return True

    def host_times(self, tactic: Tactic, tokens: int, count: int) -> tuple[float, ...]:
        """What each of `count` calls outside a graph costs the host."""
        self._replays.clear()
        call = self._call(tactic, tokens)
        self._route(tokens, turn=0)
        call()  # the first one allocates
        samples_us = []
        for _ in range(count):
            self._stage(tokens)
            samples_us.append(self._stopwatch.host_us(call))
        return tuple(samples_us)

    def _capture(self, tactic: Tactic, tokens: int) -> Call:
        call = self._call(tactic, tokens)
        if self._device.type == "cuda" and (tactic, tokens) not in self._warm:
            self._replays.clear()  # their memory may be what this call needs
            call()  # nothing can compile during a capture
            self._warm.add((tactic, tokens))
        return self._stopwatch.capture(call)

    def _call(self, tactic: Tactic, tokens: int) -> Call:
        if tokens > self._workload.max_tokens:
            raise MoeAutotuneError(f"{tokens} tokens do not fit an arena made for {self._workload.max_tokens}")
        self._release_cached()  # a backend that allocates for itself would split what another size left behind
        slices = even_pieces(tokens, self._workload.piece_tokens or tokens)
        run, rest = self._runner.run, (self._workspace, self._first_expert)
        pieces = [(tactic, self._packed, self._batch.rows(rows), self._out[rows], *rest) for rows in slices]

        def call() -> None:
            for arguments in pieces:
                run(*arguments)

        return call

    def _workspace_bytes(self, tokens: int) -> int:
        return self._runner.workspace_bytes(min(tokens, self._workload.piece_tokens or tokens))

    def _route(self, tokens: int, turn: int) -> None:
        is_fresh = turn >= ROUTING_SAMPLES
        ids = self._fresh_routing(tokens, turn) if is_fresh else self._search_routings(tokens)[turn]
        self._batch.topk_ids[:tokens] = ids
        self._stage(tokens)

    def _search_routings(self, tokens: int) -> torch.Tensor:
        if self._routed_tokens != tokens:
            turns = routing_turns(self._problem, self._workload.routing, tokens, self._workload.seed)
            for ids, routed in zip(self._routings, turns, strict=True):
                ids[:tokens] = routed
            self._routed_tokens = tokens
        return self._routings[:, :tokens]

    def _stage(self, tokens: int) -> None:
        self._runner.stage(self._batch.rows(slice(tokens)), self._workspace)

    def _output_of(self, call: Call, tokens: int) -> torch.Tensor:
        self._stage(tokens)
        call()
        self._runner.collect(self._out[:tokens])
        return self._out[:tokens]

    def _check(self, call: Callable[[], object], tokens: int, draw: int) -> None:
        rows = self._pool.fill(self._batch.rows(slice(tokens)), draw)
        # All ones is NaN in every float format: whatever is read or returned without being written shows.
        self._workspace[: self._workspace_bytes(tokens)].fill_(0xFF)
        self._out[:tokens].fill_(torch.nan)
        if reason := self._pool.mismatch(self._output_of(call, tokens), rows):
            raise WrongResultError(f"at {tokens} tokens, {reason}")


def _checksums(out: torch.Tensor) -> torch.Tensor:
    """Of the bits of each row and each column. A copy of the output would need memory that no plan allows for."""
    bits = out.view(torch.int16)
    return torch.cat([bits.sum(dimension, dtype=torch.int16) for dimension in (0, 1)])


def _enough(samples_us: list[float], best_us: float | None) -> bool:
    if not samples_us:
        return False
    if sum(samples_us) > _LONG_SCREEN_US or (best_us and min(samples_us) > _CLEAR_LOSER * best_us + 1000):
        return True
    if len(samples_us) % ROUTING_SAMPLES:
        return False
    losing = best_us is not None and statistics.median(samples_us) > _LIKELY_LOSER * best_us
    return losing or sum(samples_us) > _SCREEN_US or len(samples_us) >= 4 * ROUTING_SAMPLES
