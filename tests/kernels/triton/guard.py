"""Runs a tactic in the interpreter between guard bands, and checks every load and store that it makes."""

from collections import defaultdict

import numpy as np
import torch

from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.kernels.triton.launches import Sequencer
from moe_autotune.kernels.weights import QuantizedBatch, hidden_dtype
from tests.interpreter import repair_interpreter, watch_memory

_BAND_BYTES = 4096
_BAND_VALUE = 0xA5
_WEIGHTS = {"gate_up_weight", "down_weight"}


class Guarded:
    """Copies of tensors, each between two bands."""

    def __init__(self):
        self._buffers = []

    def __call__(self, tensor):
        buffer = torch.full((tensor.nbytes + 2 * _BAND_BYTES,), _BAND_VALUE, dtype=torch.uint8)
        self._buffers.append(buffer)
        inside = buffer[_BAND_BYTES:-_BAND_BYTES].view(tensor.dtype)
        return inside.as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def intact(self):
        bands = [band for buffer in self._buffers for band in (buffer[:_BAND_BYTES], buffer[-_BAND_BYTES:])]
        return bool((torch.cat(bands) == _BAND_VALUE).all())


class Accesses:
    """The byte offsets that one launch touched, by kind and buffer, and what came before each program's PDL wait."""

    def __init__(self, buffers):
        self._spans = {name: (tensor.data_ptr(), tensor.nbytes) for name, tensor in buffers.items()}
        self.loads, self.stores, self.prefetches = (defaultdict(list) for _ in range(3))
        self._by_kind = {"load": self.loads, "store": self.stores, "prefetch": self.prefetches}
        self.waited = set()  # of programs
        self.before_wait = set()  # of kinds and buffers

    def record(self, kind, addresses, item_bytes, program):
        if addresses.size:
            low, high = addresses.min(), addresses.max() + item_bytes
            names = [name for name, (start, size) in self._spans.items() if start <= low and high <= start + size]
            assert names, f"program {program} reaches outside its buffer"
            self._by_kind[kind][names[0]].append(addresses - self._spans[names[0]][0])
            if program not in self.waited and kind != "prefetch":
                self.before_wait.add((kind, names[0]))

    def written(self):
        return set(self.stores)

    def assert_no_race(self):
        assert not self.written() & self.loads.keys(), "a buffer is both loaded and written in one launch"
        for name, parts in self.stores.items():
            stored = np.concatenate(parts)
            assert len(np.unique(stored)) == len(stored), f"a value of {name} is stored twice"

    def assert_safe_to_overlap(self, previous):
        """Under PDL, a launch runs beside the one before it until it waits. Before the first, anything may run."""
        assert (0, 0, 0) in self.waited, "the next launch could overtake the one before"
        for kind, name in self.before_wait:
            assert kind == "load", f"{name} is written before the wait"
            assert previous and name not in previous.written(), f"{name} is read before the wait"

    def rows_touched(self, name, row_bytes):
        parts = [*self.loads.get(name, []), *self.stores.get(name, [])]
        return {row for part in parts for row in np.unique(part // row_bytes).tolist()}


def run_guarded(space, tactic, weights, batch, first_expert):
    """The output, after checking that nothing strays, races, or touches another rank's rows."""
    repair_interpreter()
    problem, tokens, guarded = space.problem, len(batch.topk_ids), Guarded()
    packed, schedule = TritonRunner(space, torch.device("cpu")).pack(weights), space.schedule(tactic)
    batch = batch._make(map(guarded, batch))
    out = guarded(torch.full((tokens, problem.hidden_size), torch.nan, dtype=hidden_dtype(problem)))
    workspace = guarded(torch.full((space.workspace_bytes(tokens),), 0xFF, dtype=torch.uint8))
    sequencer = Sequencer(problem, schedule, packed, space.device.sm_count, isinstance(batch, QuantizedBatch))
    scratch = {name: part for name, part in sequencer.carve(workspace, tokens)._asdict().items() if part is not None}

    local = (batch.topk_ids >= first_expert) & (batch.topk_ids < first_expert + problem.num_local_experts)
    local_tokens = set(local.any(1).nonzero()[:, 0].tolist())
    history = []
    for kernel, grid, args, *_ in sequencer.launches(packed, batch, out, workspace, first_expert):
        accesses = Accesses({**packed, **batch._asdict(), **scratch, "out": out})
        with watch_memory(accesses.record, accesses.waited.add):
            kernel[grid](*args)
        accesses.assert_no_race()
        if schedule.pdl:
            accesses.assert_safe_to_overlap(history[-1] if history else None)
        assert accesses.written() <= {*scratch, "out"}
        assert accesses.prefetches.keys() <= _WEIGHTS
        assert accesses.rows_touched("hidden", batch.hidden[0].nbytes) <= local_tokens
        assert accesses.rows_touched("hidden_fp8", problem.hidden_size) <= local_tokens
        assert local_tokens or not accesses.loads.keys() & _WEIGHTS
        history.append(accesses)
        # An engine may give the hidden states' memory as the output.
        assert "hidden" not in accesses.loads or not any("out" in earlier.written() for earlier in history)
    _assert_only_local_results(problem, schedule, history[-2:], local.flatten().nonzero()[:, 0].tolist())
    assert guarded.intact()
    return out


def _assert_only_local_results(problem, schedule, down_and_combine, local_routes):
    splits = schedule.down.split_k
    row_bytes = problem.hidden_size * (4 * splits if splits > 1 else 2)
    rows = range(len(local_routes)) if schedule.down.tma_store else local_routes
    for accesses in down_and_combine:
        assert accesses.rows_touched("results", row_bytes) == set(rows)
