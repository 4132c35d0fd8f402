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
    """The byte offsets that one launch loaded and stored, by buffer and program."""

    def __init__(self, buffers):
        self._spans = {name: (tensor.data_ptr(), tensor.nbytes) for name, tensor in buffers.items()}
        self.loads, self.stores = (defaultdict(lambda: defaultdict(list)) for _ in range(2))

    def record(self, is_store, addresses, item_bytes, program):
        if addresses.size:
            low, high = addresses.min(), addresses.max() + item_bytes
            names = [name for name, (start, size) in self._spans.items() if start <= low and high <= start + size]
            assert names, f"program {program} reaches outside its buffer"
            (self.stores if is_store else self.loads)[names[0]][program].append(addresses - self._spans[names[0]][0])

    def assert_no_race(self):
        for name, by_program in self.stores.items():
            assert name not in self.loads, f"{name} is both loaded and stored in one launch"
            stored = np.concatenate([part for parts in by_program.values() for part in parts])
            assert len(np.unique(stored)) == len(stored), f"a value of {name} is stored twice"

    def rows_touched(self, name, row_bytes):
        parts = (part for kind in (self.loads, self.stores) for each in kind.get(name, {}).values() for part in each)
        return {row for part in parts for row in np.unique(part // row_bytes).tolist()}


def run_guarded(space, tactic, weights, batch, first_expert):
    """The output, after checking that nothing strays, races, or touches another rank's rows."""
    repair_interpreter()
    problem, tokens, guarded = space.problem, len(batch.topk_ids), Guarded()
    packed = TritonRunner(space, torch.device("cpu")).pack(weights)
    batch = batch._make(map(guarded, batch))
    out = guarded(torch.full((tokens, problem.hidden_size), torch.nan, dtype=hidden_dtype(problem)))
    workspace = guarded(torch.full((space.workspace_bytes(tokens),), 0xFF, dtype=torch.uint8))
    sequencer = Sequencer(
        problem, space.schedule(tactic), packed, space.device.sm_count, isinstance(batch, QuantizedBatch)
    )
    scratch = {name: part for name, part in sequencer.carve(workspace, tokens)._asdict().items() if part is not None}

    local = (batch.topk_ids >= first_expert) & (batch.topk_ids < first_expert + problem.num_local_experts)
    local_tokens, local_routes = (set(mask.nonzero()[:, 0].tolist()) for mask in (local.any(1), local.flatten()))
    for kernel, grid, args, *_ in sequencer.launches(packed, batch, out, workspace, first_expert):
        accesses = Accesses({**packed, **batch._asdict(), **scratch, "out": out})
        with watch_memory(accesses.record):
            kernel[grid](*args)
        accesses.assert_no_race()
        assert accesses.stores.keys() <= {*scratch, "out"}
        assert accesses.rows_touched("hidden", batch.hidden[0].nbytes) <= local_tokens
        assert accesses.rows_touched("hidden_fp8", problem.hidden_size) <= local_tokens
        assert accesses.rows_touched("results", 2 * problem.hidden_size) <= local_routes
        assert accesses.rows_touched("topk_weights", batch.topk_weights.element_size()) <= local_routes
        assert local_routes or not accesses.loads.keys() & {"gate_up_weight", "down_weight"}
    assert guarded.intact()
    return out
