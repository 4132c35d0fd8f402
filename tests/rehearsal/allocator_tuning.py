"""The tuner's meter, given one layer's weights and what `plan` asked for beside them."""

import itertools
from unittest import mock

import torch

from moe_autotune.measure.meter import Meter, Workload
from moe_autotune.measure.routing import Routing
from moe_autotune.planning.fit.buckets import tuning_bytes
from tests.rehearsal.allocator_limit import only_free, runs_out, start_afresh

_where = torch.where


def tuning_runs_out(plan, backend, options, share=1.0, as_sweep=False):
    """With `as_sweep`, the meter also runs twice the top bucket in pieces, with the bytes that a sweep plans."""
    space, buckets = plan.tuning.backends[backend].space, plan.tuning.backends[backend].largest
    workload, planned_bytes = Workload(space, buckets.buckets[-1], Routing(), seed=0), buckets.tuning_bytes
    if as_sweep and space.serves:
        workload = Workload(space, 2 * workload.max_tokens, Routing(), seed=0, piece_tokens=workload.max_tokens)
        planned_bytes = tuning_bytes(space, workload.max_tokens, workload.piece_tokens)
    start_afresh(options)
    with (
        only_free(space.problem.weight_bytes + int(share * planned_bytes)),
        mock.patch("moe_autotune.measure.accuracy.mismatch_by_rows", lambda *_: None),
        mock.patch("torch.where", _every_token),
    ):
        return runs_out(lambda: _tune(workload))


def _every_token(condition, *choices):
    """No values tell which tokens an expert has, so the reference gives it all of them: its worst case."""
    if choices:
        return _where(condition, *choices)
    tokens = torch.arange(len(condition), device=condition.device)
    return tokens, torch.zeros_like(tokens)


def _tune(workload):
    """A bucket's steps in the tuner's order: screening, finals in which several graphs are alive, and the check."""
    meter = Meter(workload, "cuda:0")
    for tokens in sorted({1, workload.max_tokens // 2 + 1, workload.max_tokens}):
        piece_tokens = min(tokens, workload.piece_tokens or tokens)
        count = 1 if workload.space.name == "triton" else 3  # only our own kernels are built, which takes long
        tactics = list(itertools.islice(workload.space.listing(piece_tokens), count))
        for tactic in tactics:
            meter.screen(tactic, tokens, best_us=1e-3)
        for turn, tactic in itertools.product(range(2), tactics):
            meter.sample(tactic, tokens, turn)
        meter.verify(tactics[-1], (tokens // 2 + 1, tokens))
