"""Our Triton kernels inside an engine: which batches they serve, and running them on the engine's own tensors."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from moe_autotune.backends import make_space
from moe_autotune.backends.runner import Packed, unpacked
from moe_autotune.backends.triton.runner import TritonRunner
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.cache.selection import Results, choose, staleness
from moe_autotune.cache.wins import OUR_BACKEND, describe_wins, won_tactics
from moe_autotune.core.environment import Environment, current_environment
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.problem import Problem
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.variables import KERNELS_SUBFOLDER, KERNELS_VARIABLE
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.request import read_caches
from moe_autotune.kernels.weights import DTYPES, check_weights, gemm_sizes, projection_layout

FLOAT_PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}


class Wins:
    """One problem's winning tactics and their binaries. It holds no tensors, so a model's layers share it."""

    def __init__(self, results: Results, rival: str, here: Environment, device: torch.device) -> None:
        space = make_space(OUR_BACKEND, results.problem, here.device)
        assert isinstance(space, TritonSpace)
        self.problem = results.problem
        self.sizes = describe_wins(results.cache, rival)
        self.runner = TritonRunner(space, device)
        self.runner.prepare()
        won = won_tactics(results.cache, rival)
        self._buckets = results.result.buckets
        self._tactics = [self._if_runnable(won.get(tokens)) for tokens in self._buckets]
        self._tactics.append(None)  # nothing was timed above the top bucket
        self.top_tokens = max(won)
        self._ranks = _tensor_ranks(self.problem)

    def tactic(self, tokens: int) -> Tactic | None:
        """None where the engine's own kernel serves. By the count alone, so that a captured graph stays right."""
        return self._tactics[bisect_left(self._buckets, tokens)] if tokens else None

    def workspace_bytes(self, tokens: int) -> int:
        """Enough for any batch of up to `tokens` that we serve."""
        return self.runner.workspace_bytes(min(tokens, self.top_tokens))

    def routing(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and router weights, converted unless they can be read as they are."""
        dtypes = self.runner.routing_dtypes()
        if all(tensor.dtype in dtypes and tensor.is_contiguous() for tensor in (ids, weights)):
            return ids, weights
        return ids.int().contiguous(), weights.float().contiguous()

    def packed(self, tensors: Mapping[str, Tensor | None]) -> Packed:
        """Views of an engine's tensors, given by our names. It gives some scales an axis of length one more."""
        packed = {}
        for name, tensor in tensors.items():
            if tensor is not None:
                has_extra_axis = tensor.dim() == self._ranks.get(name, -2) + 1
                packed[name] = tensor.squeeze(-1) if has_extra_axis else tensor
        return packed

    def load(self, packed: Packed, is_quantized: bool) -> None:
        """Check a layer's tensors, and load every binary, which a graph's capture must not do. Raises `InputError`."""
        weights = unpacked(packed)
        check_weights(self.problem, weights)
        for name, tensor in self.runner.pack(weights).items():
            if tensor is not packed[name]:
                raise InputError(f"they would need a second copy of {name}, which has strides {packed[name].stride()}.")
        for tactic in dict.fromkeys(filter(None, self._tactics)):
            self.runner.load(tactic, packed, is_quantized)

    def _if_runnable(self, tactic: Tactic | None) -> Tactic | None:
        if tactic is None or self.runner.cannot_run(tactic) or self.runner.missing_tool(tactic):
            return None
        return tactic


class OwnKernels:
    """The caches that MOE_AUTOTUNE_KERNELS names."""

    def __init__(self, source: str, log: Log) -> None:
        self.caches = read_caches(KERNELS_VARIABLE, source, KERNELS_SUBFOLDER, log)
        self._engine = log.engine
        self._log = log
        self._wins: dict[tuple[Problem, torch.device], Wins] = {}

    def find(self, problem: Problem, device: torch.device) -> Wins:
        """Raises `CacheError` unless valid results show a win."""
        if (problem, device) not in self._wins:
            here = current_environment(device)
            results = self._choose(problem, here)
            if warning := results.warning(here):
                self._log.warning(f"moe-autotune: {warning}")
            self._wins[problem, device] = Wins(results, self._engine.triton_backend, here, device)
        return self._wins[problem, device]

    def report_serving(self, wins: Wins) -> None:
        self._log.info(f"moe-autotune runs its own kernels on batches of {wins.sizes}: {wins.problem}.")

    def report_declined(self, reason: Exception) -> None:
        self._log.warning(f"moe-autotune leaves a MoE layer to {self._engine.title}'s own kernel: {reason}")

    def _choose(self, problem: Problem, here: Environment) -> Results:
        rival = self._engine.triton_backend
        tune = f"Run `moe-autotune tune --backend {OUR_BACKEND} --backend {rival}` with this server's flags."
        candidates = []
        for deterministic in (False, True):
            candidates += self.caches.candidates(replace(problem, deterministic=deterministic), OUR_BACKEND)
        compared = [each for each in candidates if rival in each.cache.backends]
        if not compared:
            raise CacheError(f"{KERNELS_VARIABLE} compares the two for no layer of {problem}. {tune}")
        # A new release of the engine may have made its kernel faster.
        still_compared = [each for each in compared if not staleness(rival, each.cache.environment, here)]
        results = choose(still_compared, here)
        if results is None:
            differences = compared[0].staleness(here) + staleness(rival, compared[0].cache.environment, here)
            raise CacheError(f"{compared[0].path} is stale ({'; '.join(dict.fromkeys(differences))}). {tune}")
        if not won_tactics(results.cache, rival):
            raise CacheError(f"{results.path} shows no bucket in which ours are faster.")
        return results


def _tensor_ranks(problem: Problem) -> dict[str, int]:
    ranks = {}
    for gemm, sizes in gemm_sizes(problem).items():
        for name, (shape, _) in projection_layout(problem, *sizes).items():
            ranks[f"{gemm}_{name}"] = len(shape)
    return ranks
