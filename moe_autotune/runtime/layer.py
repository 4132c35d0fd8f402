"""`TunedMoE`."""

import operator
import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_autotune.cache import TacticCache
from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.environment import current_environment
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.problem import Problem
from moe_autotune.kernels.weights import Projection, hidden_dtype
from moe_autotune.runtime.executor import executor_for, table_text, tuned_moe
from moe_autotune.runtime.layer_weights import LayerWeights, expert_weights
from moe_autotune.runtime.tactic_table import TacticTable, default_table, runnable_table, tuned_table
from moe_autotune.runtime.workspace import PickledWorkspace, checked_workspace, new_workspace

_ID_DTYPES = (torch.int32, torch.int64)


class TunedMoE(nn.Module):
    """One rank's routed experts, for inference, run with a cache's tactics.

    `gate_up` is [e, 2I, H] with the gate rows first ([e, I, H] when ungated) and `down` is [e, H, I], for the e
    local experts. Quantized weights and biases come as a `Projection`. The layer stays on their device and in
    their dtype, and adds nothing to a state dict. Given a module's parameters, it follows them when they are
    loaded again or replaced.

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
        if not isinstance(cache, TacticCache | _Folder):
            raise InputError(f"cache is a {type(cache).__name__}. Pass TacticCache.load(path), or use from_folder.")
        self.problem = cache.problem
        weights = expert_weights(self.problem, gate_up, down)
        self._first_expert = _first_expert(self.problem, ep_rank)
        self._dtype = hidden_dtype(self.problem)
        self._device = weights.gate_up.weight.device
        if self._device.type not in ("cpu", "cuda"):
            raise InputError(f"The weights are on {self._device}. Load them onto a CPU or a CUDA device first.")

        table = self._choose_table(cache, backend, fallback)
        self._table = table_text(table)
        runner = executor_for(self._table, self._device).runner
        self.backend = runner.space.name
        self.piece_tokens = table.buckets[-1]
        workspace_bytes = runner.workspace_bytes(self.piece_tokens)
        if workspace is None:
            self.workspace = new_workspace(workspace_bytes, self._device)
        else:
            self.workspace = checked_workspace(workspace, workspace_bytes, self._device)
        self.set_weights(gate_up, down, consume=consume)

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
        source: Any = _Folder(folder, problem)
        return cls(source, gate_up, down, **options)

    def set_weights(self, gate_up: Tensor | Projection, down: Tensor | Projection, *, consume: bool = False) -> None:
        """Serve these weights from now on. A CUDA graph that was captured earlier must be captured again."""
        weights = expert_weights(self.problem, gate_up, down)
        if (device := weights.gate_up.weight.device) != self._device:
            raise InputError(f"The weights are on {device}, and this layer stays on {self._device}. Move them there.")
        runner = executor_for(self._table, self._device).runner
        self._weights = LayerWeights(self.problem, weights, runner.pack, consume=consume)

    def forward(self, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """[T, H] from hidden [T, H], global expert ids [T, k] and their weights [T, k].

        A token's experts must differ. Other ranks' ids, and -1, add nothing: under EP or TP the result is this
        rank's partial sum.
        """
        self._check_batch(hidden, topk_ids, topk_weights)
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling:
            self._weights.refresh()
        packed = self._weights.packed
        # Through the operator, a backward pass fails loudly where it would otherwise lose gradients silently.
        is_tracked = (hidden.requires_grad or topk_weights.requires_grad) and torch.is_grad_enabled()
        if is_tracked or is_compiling:
            tensors, names = list(packed.values()), ",".join(packed)
            batch = hidden, topk_ids, topk_weights
            return tuned_moe(*batch, tensors, self.workspace, names, self._table, self._first_expert)
        executor = executor_for(self._table, self._device)
        return executor.run(hidden, topk_ids, topk_weights, packed, self.workspace, self._first_expert)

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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "workspace": PickledWorkspace.of(self.workspace)}

    def _choose_table(self, cache: "TacticCache | _Folder", backend: str | None, fallback: bool) -> TacticTable:
        here = current_environment(self._device)
        try:
            caches = CacheSet.load(cache.path) if isinstance(cache, _Folder) else CacheSet.of(cache)
            results = caches.find(self.problem, here, backend)
            table = tuned_table(results, here.device)
            runner = executor_for(table_text(table), self._device).runner
            table, replacement = runnable_table(table, runner)
        except CacheError as error:
            if not fallback:
                raise
            _warn(f"Using untuned default tactics. {error}")
            return default_table(self.problem, here, backend)
        for message in filter(None, (results.warning(here), replacement)):
            _warn(message)
        return table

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


class _Folder(NamedTuple):
    """Takes a cache's place until the weights say which device to find one for."""

    path: str | os.PathLike[str]
    problem: Problem


def _first_expert(problem: Problem, ep_rank: int | None) -> int:
    if ep_rank is None and problem.ep_size > 1:
        raise InputError(f"The experts are split over {problem.ep_size} ranks. Pass ep_rank to say which these are.")
    try:
        return problem.first_expert(0 if ep_rank is None else operator.index(ep_rank))
    except TypeError:
        raise InputError(f"ep_rank is {ep_rank!r:.60}; it must be a whole number.") from None


def _warn(message: str) -> None:
    # Attributed to this line, so that Python shows it once however many layers a model has.
    warnings.warn(message, RuntimeWarning, stacklevel=1)
