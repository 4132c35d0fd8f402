"""`TunedMoE`."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_autotune.cache import TacticCache
from moe_autotune.cache.folder import find_cache
from moe_autotune.environment import Environment, current_environment
from moe_autotune.errors import CacheError, InputError
from moe_autotune.kernels.weights import ExpertWeights, Projection, check_weights, hidden_dtype
from moe_autotune.problem import Problem
from moe_autotune.runtime.executor import executor_for, table_text, tuned_moe
from moe_autotune.runtime.tactic_table import TacticTable, default_table, tuned_table

_ID_DTYPES = (torch.int32, torch.int64)


class TunedMoE(nn.Module):
    """One rank's routed experts, for inference, run with a cache's tactics.

    `gate_up` is [e, 2I, H] with the gate rows first ([e, I, H] when ungated) and `down` is [e, H, I], for the e
    local experts. Quantized weights and biases come as a `Projection`. The layer stays on their device and in
    their dtype, and adds nothing to a state dict.

    ep_rank: which slice of the experts these are; required under expert parallelism.
    backend: one of the cache's backends, if not the recommended one.
    workspace: another layer's `workspace`, to share it. Layers on different streams each need their own.
    fallback: on a missing or stale cache, warn and use default tactics instead of raising `CacheError`.
    consume: let the backend rearrange the weights in place, where it would otherwise copy them.
    """

    def __init__(
        self,
        cache: TacticCache,
        gate_up: Tensor | Projection,
        down: Tensor | Projection,
        *,
        ep_rank: int | None = None,
        backend: str | None = None,
        workspace: Tensor | None = None,
        fallback: bool = False,
        consume: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(cache, TacticCache | _Search):
            raise InputError(f"cache is a {type(cache).__name__}. Pass TacticCache.load(path), or use from_folder.")
        self.problem = problem = cache.problem
        weights = ExpertWeights(_projection("gate_up", gate_up), _projection("down", down))
        check_weights(problem, weights)
        if ep_rank is None and problem.ep_size > 1:
            raise InputError(
                f"The experts are split over {problem.ep_size} ranks. Pass ep_rank to say which these are."
            )
        self._first_expert = problem.first_expert(ep_rank or 0)
        self._device, self._dtype = weights.gate_up.weight.device, hidden_dtype(problem)
        if self._device.type not in ("cpu", "cuda"):
            raise InputError(f"The weights are on {self._device}. Load them onto a CPU or a CUDA device first.")

        table = self._choose_table(cache, backend, fallback)
        self._table = table_text(table)
        runner = executor_for(self._table, self._device).runner
        self.backend, self.piece_tokens = runner.space.name, table.buckets[-1]
        self.workspace = self._checked_workspace(workspace, runner.workspace_bytes(self.piece_tokens))
        with torch.no_grad():
            self._packed = dict(runner.pack(weights, consume=consume))

    @classmethod
    def from_folder(
        cls,
        folder: str | os.PathLike[str],
        problem: Problem,
        gate_up: Tensor | Projection,
        down: Tensor | Projection,
        **options: Any,
    ) -> "TunedMoE":
        """As the constructor, with the cache in a folder (or file) that fits the problem and this machine."""
        search: Any = _Search(problem, lambda here: find_cache(folder, problem, here, options.get("backend")))
        return cls(search, gate_up, down, **options)

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """[T, H] from hidden [T, H], global expert ids [T, k] and their weights [T, k].

        A token's experts must differ. Other ranks' ids, and -1, add nothing: under EP or TP the result is this
        rank's partial sum.
        """
        self._check_batch(hidden, topk_ids, topk_weights)
        # Through the operator, a backward pass fails loudly where it would otherwise lose gradients silently.
        tracked = (hidden.requires_grad or topk_weights.requires_grad) and torch.is_grad_enabled()
        if tracked or torch.compiler.is_compiling():
            tensors, names = list(self._packed.values()), ",".join(self._packed)
            batch = hidden, topk_ids, topk_weights
            return tuned_moe(*batch, tensors, self.workspace, names, self._table, self._first_expert)
        executor = executor_for(self._table, self._device)
        return executor.run(hidden, topk_ids, topk_weights, self._packed, self.workspace, self._first_expert)

    def warm_up(self) -> None:
        """Compile and load every tactic now. Call it once per model, before serving or capturing CUDA graphs."""
        table = executor_for(self._table, self._device).table
        # Every bucket and not only every tactic, because FlashInfer's block FP8 compiles for the size.
        for tokens in table.buckets if table.device.kind == "cuda" else (1,):
            hidden = torch.zeros(tokens, self.problem.hidden_size, dtype=self._dtype, device=self._device)
            ids = torch.arange(self.problem.top_k, device=self._device).expand(tokens, -1)
            self(hidden, ids, torch.zeros(ids.shape, device=self._device))

    def extra_repr(self) -> str:
        return f"{self.problem}, backend {self.backend}"

    def _choose_table(self, cache: "TacticCache | _Search", backend: str | None, fallback: bool) -> TacticTable:
        here = current_environment(self._device)
        try:
            table = tuned_table(cache.find(here) if isinstance(cache, _Search) else cache, here, backend)
            runner = executor_for(table_text(table), self._device).runner
            for reason in filter(None, map(runner.cannot_run, table.tactics)):
                raise CacheError(f"The cache has a tactic that cannot run here: {reason}.")
            return table
        except CacheError as error:
            if not fallback:
                raise
            # Attributed to this line, so that Python shows it once however many layers a model has.
            warnings.warn(f"Using untuned default tactics. {error}", RuntimeWarning, stacklevel=1)
            return default_table(self.problem, here, backend)

    def _checked_workspace(self, workspace: Tensor | None, size_bytes: int) -> Tensor:
        if workspace is None:
            with torch.inference_mode(False):  # or it could be written only in inference mode
                return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)
        if not (
            isinstance(workspace, Tensor)
            and (workspace.dtype, workspace.device, workspace.stride()) == (torch.uint8, self._device, (1,))
            and workspace.storage_offset() % 256 == 0
            and len(workspace) >= size_bytes
        ):
            raise InputError(
                f"workspace must be a flat, 256-byte aligned uint8 tensor of at least {size_bytes:,} bytes on "
                f"{self._device}. Pass the `workspace` of a layer with the same cache, or leave it out."
            )
        return workspace

    def _check_batch(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> None:
        problem = self.problem
        if not (isinstance(hidden, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
            raise InputError("hidden, topk_ids and topk_weights must be tensors.")
        shape = hidden.shape
        if len(shape) != 2 or shape[1] != problem.hidden_size:
            raise InputError(f"hidden has shape {list(shape)}; it must be [tokens, {problem.hidden_size}].")
        if not ids.shape == weights.shape == (shape[0], problem.top_k):
            raise InputError(
                f"topk_ids and topk_weights have shapes {list(ids.shape)} and {list(weights.shape)}; "
                f"both must be [{shape[0]}, {problem.top_k}], tokens by top-k."
            )
        if hidden.dtype != self._dtype:
            raise InputError(f"hidden has dtype {hidden.dtype}; this {problem.precision} layer takes {self._dtype}.")
        if ids.dtype not in _ID_DTYPES or not weights.dtype.is_floating_point:
            raise InputError(
                f"topk_ids has dtype {ids.dtype} and topk_weights {weights.dtype}; "
                "ids must be int32 or int64, and weights floating point."
            )
        if not hidden.device == ids.device == weights.device == self._device:
            raise InputError(f"hidden, topk_ids and topk_weights must all be on {self._device}, with the weights.")


class _Search:
    """Takes a cache's place until the weights say which device to find one for."""

    def __init__(self, problem: Problem, find: Callable[[Environment], TacticCache]) -> None:
        self.problem = problem
        self.find = find


def _projection(name: str, given: Tensor | Projection) -> Projection:
    projection = Projection(given) if isinstance(given, Tensor) else given
    if not isinstance(projection, Projection) or not all(isinstance(t, Tensor) for t in projection.tensors().values()):
        raise InputError(f"{name} must be a tensor, or a Projection of tensors.")
    return Projection(**{field: tensor.detach() for field, tensor in projection.tensors().items()})
