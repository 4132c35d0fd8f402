"""Checks every row of a batch of any size against the reference, in bounded memory and time."""

from collections.abc import Sequence

import torch

from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Rounding
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.reference import mismatch_by_rows, reference_moe
from moe_autotune.kernels.synthetic import synthetic_batch
from moe_autotune.kernels.weights import Batch, ExpertWeights
from moe_autotune.planning.fit.buckets import CHECK_ROWS_AT_ONCE, CHECK_TOKENS


class CheckPool:
    """A few hundred tokens and their reference results.

    A MoE layer treats each token on its own, so a batch drawn from the pool has a known answer. The reference
    therefore runs once, and the weights may then be packed in place.

    Given several roundings, the likeliest first, an output is right if the whole of it matches any one.
    """

    def __init__(
        self,
        problem: Problem,
        weights: ExpertWeights,
        first_expert: int,
        seed: int,
        roundings: Sequence[Rounding] = (DEFAULT_ROUNDING,),
    ) -> None:
        self._problem = problem
        self._batch = synthetic_batch(problem, CHECK_TOKENS, weights.gate_up.weight.device, seed)
        # Under wide EP a small batch might reach no local expert, and then all zeros would pass.
        ids = self._batch.topk_ids[0]
        ids += first_expert - int(ids[0])
        ids %= problem.num_experts
        # The device holds one result at a time, so that more roundings need no more of its memory.
        self._loaded = roundings[0]
        self._expected = reference_moe(problem, weights, self._batch, first_expert, self._loaded)
        self._on_host: dict[Rounding, torch.Tensor] = {}
        if len(roundings) > 1:
            self._on_host[self._loaded] = self._expected.to("cpu", copy=True)
        for other in roundings[1:]:
            self._on_host[other] = reference_moe(problem, weights, self._batch, first_expert, other).cpu()

    def fill(self, batch: Batch, draw: int) -> torch.Tensor:
        """Overwrite the batch with tokens from the pool, and return which. Odd draws crowd a few experts."""
        generator = torch.Generator().manual_seed(draw)
        rows = torch.randint(3 if draw % 2 else CHECK_TOKENS, (len(batch.hidden),), generator=generator)
        rows[-1] = 0
        rows = rows.to(batch.hidden.device)
        for source, target in zip(self._batch, batch, strict=True):
            torch.index_select(source, 0, rows, out=target)
        return rows

    def mismatch(self, out: torch.Tensor, rows: torch.Tensor) -> str | None:
        """None if `out` is right. Else how it differs under the rounding that last matched, or the likeliest."""
        first = self._loaded
        reason = self._mismatch_with_loaded(out, rows)
        if reason is None or not self._on_host:
            return reason
        others = [rounding for rounding in self._on_host if rounding != first]
        for rounding in others:
            self._load(rounding)
            if self._mismatch_with_loaded(out, rows) is None:
                return None
        self._load(first)
        return reason

    def _load(self, rounding: Rounding) -> None:
        self._expected.copy_(self._on_host[rounding])
        self._loaded = rounding

    def _mismatch_with_loaded(self, out: torch.Tensor, rows: torch.Tensor) -> str | None:
        parts = zip(out.split(CHECK_ROWS_AT_ONCE), rows.split(CHECK_ROWS_AT_ONCE), strict=True)
        error_norms = torch.cat([self._expected[index].sub_(part).norm(dim=1) for part, index in parts])
        expected_norms = self._expected.norm(dim=1)[rows]
        return mismatch_by_rows(self._problem, error_norms, expected_norms, self._loaded)
