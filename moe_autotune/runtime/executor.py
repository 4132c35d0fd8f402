"""Runs a schedule, piece by piece, and shows it to torch.compile as one operator."""

import functools
import json
import threading

import torch
from torch import Tensor

from moe_autotune.backends import make_runner
from moe_autotune.backends.runner import Packed
from moe_autotune.buckets import bucket_index, even_pieces
from moe_autotune.kernels.weights import Batch
from moe_autotune.records import from_record, to_record
from moe_autotune.runtime.schedule import Schedule


class Executor:
    """A schedule's prepared runner. It holds no tensors, so layers with equal schedules share one."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule = schedule
        self.runner = make_runner(schedule.space, device)
        self._gpu_index = device.index if device.type == "cuda" else -1  # torch.cuda.device(-1) does nothing
        self._lock = threading.Lock()  # two threads would otherwise interleave their steps in one workspace
        with torch.cuda.device(self._gpu_index):
            self.runner.prepare()

    def run(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, packed: Packed, workspace: Tensor, first_expert: int
    ) -> Tensor:
        out = hidden.new_empty(hidden.shape)
        piece_tokens = self.schedule.buckets[-1]
        with self._lock, torch.cuda.device(self._gpu_index):
            if 0 < len(out) <= piece_tokens:  # slicing four tensors would cost a decode step several microseconds
                self._run_piece(hidden, ids, weights, packed, out, workspace, first_expert)
                return out
            for rows in even_pieces(len(out), piece_tokens):
                self._run_piece(hidden[rows], ids[rows], weights[rows], packed, out[rows], workspace, first_expert)
        return out

    def _run_piece(
        self, hidden: Tensor, ids: Tensor, weights: Tensor, packed: Packed, out: Tensor, workspace: Tensor, first: int
    ) -> None:
        # Converted here and not for the whole batch, so that the copies are bounded too.
        batch = Batch(hidden.contiguous(), ids.int().contiguous(), weights.float().contiguous())
        tactic = self.schedule.tactics[bucket_index(self.schedule.buckets, len(out))]
        self.runner.run(tactic, packed, batch, out, workspace, first)


def schedule_text(schedule: Schedule) -> str:
    """The schedule as a string, which unlike an object can be an operator's argument in a compiled graph."""
    return json.dumps(to_record(schedule), separators=(",", ":"))


@functools.cache
def executor_for(schedule: str, device: torch.device) -> Executor:
    return Executor(from_record(Schedule, json.loads(schedule)), device)


# The workspace is not declared as mutated: nothing in it outlives a call, and torch.compile would copy it.
@torch.library.custom_op("moe_autotune::tuned_moe", mutates_args=())
def tuned_moe(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    packed: list[Tensor],
    workspace: Tensor,
    packed_names: str,
    schedule: str,
    first_expert: int,
) -> Tensor:
    named = dict(zip(packed_names.split(","), packed, strict=True))
    return executor_for(schedule, hidden.device).run(hidden, ids, weights, named, workspace, first_expert)


@tuned_moe.register_fake
def _traced_output(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape)
