"""Runs a table, piece by piece, and shows it to torch.compile as one operator."""

import contextlib
import functools
import json
import threading
from bisect import bisect_left
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_autotune.backends import make_runner
from moe_autotune.backends.runner import Packed
from moe_autotune.core.buckets import even_pieces
from moe_autotune.core.records import from_record, to_record
from moe_autotune.kernels.weights import Batch
from moe_autotune.runtime.layer_weights import freed_error
from moe_autotune.runtime.tactic_table import TacticTable
from moe_autotune.runtime.workspace import workspace_lock


class _ThreadState(threading.local):
    has_context = False


class Executor:
    """A table's prepared runner. It holds no tensors, so layers with equal tables share one."""

    def __init__(self, table: TacticTable, device: torch.device) -> None:
        self.table = table
        self.runner = make_runner(table.space, device)
        self._gpu_index = device.index if device.type == "cuda" else None
        self._piece_tokens = table.buckets[-1]
        self._routing_dtypes = self.runner.routing_dtypes()
        self._thread = _ThreadState()
        self._lock = threading.Lock()  # runners need not be safe for threads
        with self._on_device():
            self.runner.prepare()

    def run(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, packed: Packed, workspace: Tensor, first_expert: int
    ) -> Tensor:
        if not self._is_on_device():  # entering a guard in every call would cost a decode step microseconds
            with self._on_device():
                return self.run(hidden, ids, weights, packed, workspace, first_expert)
        for name, tensor in packed.items():
            if not tensor.untyped_storage().nbytes():
                raise freed_error(name)
        tokens = hidden.shape[0]
        if 0 < tokens <= self._piece_tokens:  # and so would slicing four tensors
            hidden = hidden.contiguous()
            out = torch.empty_like(hidden)
            self._run_piece(tokens, hidden, ids, weights, packed, out, workspace, first_expert)
            return out
        out = hidden.new_empty(hidden.shape)
        for rows in even_pieces(tokens, self._piece_tokens):
            piece = hidden[rows].contiguous(), ids[rows], weights[rows]
            self._run_piece(rows.stop - rows.start, *piece, packed, out[rows], workspace, first_expert)
        return out

    def _run_piece(
        self,
        tokens: int,
        hidden: Tensor,
        ids: Tensor,
        weights: Tensor,
        packed: Packed,
        out: Tensor,
        workspace: Tensor,
        first_expert: int,
    ) -> None:
        # Converted here and not for the whole batch, so that the copies are bounded too.
        if ids.dtype not in self._routing_dtypes:
            ids = ids.clamp(-1, self.table.problem.num_experts).int()  # or 2**32 + 1 would become expert 1
        if weights.dtype not in self._routing_dtypes:
            weights = weights.float()
        batch = Batch(hidden, ids.contiguous(), weights.contiguous())
        tactic = self.table.tactics[bisect_left(self.table.buckets, tokens)]
        with workspace_lock(workspace), self._lock:
            self.runner.run(tactic, packed, batch, out, workspace, first_expert)

    def _is_on_device(self) -> bool:
        if self._gpu_index is None:
            return True
        return self._thread.has_context and torch.cuda.current_device() == self._gpu_index

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._gpu_index is None:
            yield
            return
        with torch.cuda.device(self._gpu_index):
            # The guard binds no context to a new thread whose device is the current one already. Triton encodes
            # TMA descriptors before it binds one itself, and the driver refuses that.
            torch.cuda.set_device(self._gpu_index)
            self._thread.has_context = True
            yield


def table_text(table: TacticTable) -> str:
    """The table as a string, which unlike an object can be an operator's argument in a compiled graph."""
    return json.dumps(to_record(table), separators=(",", ":"))


@functools.cache
def executor_for(table: str, device: torch.device) -> Executor:
    return Executor(from_record(TacticTable, json.loads(table)), device)


# The workspace is not declared as mutated: nothing in it outlives a call, and torch.compile would copy it.
@torch.library.custom_op("moe_autotune::tuned_moe", mutates_args=())
def tuned_moe(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    packed: list[Tensor],
    workspace: Tensor,
    packed_names: str,
    table: str,
    first_expert: int,
) -> Tensor:
    named = dict(zip(packed_names.split(","), packed, strict=True))
    return executor_for(table, hidden.device).run(hidden, ids, weights, named, workspace, first_expert)


@tuned_moe.register_fake
def _traced_output(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)
