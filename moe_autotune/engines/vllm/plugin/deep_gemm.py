"""Keeps vLLM's warm-up of DeepGEMM within a piece.

It calls DeepGEMM itself, on the largest batch of all DP ranks. Its buffers come from the workspace, which never
shrinks, so they would undo the bound.
"""

import importlib
from collections.abc import Callable
from typing import Any

from moe_autotune.core.units import ceil_div
from moe_autotune.engines.plugin.seams import by_name, parameter_names

_MODULE = "vllm.model_executor.warmup.deep_gemm_warmup"
_NAMES = ("w1", "w2", "num_topk", "max_tokens")


def limit_warm_up(piece_tokens: int) -> None:
    """To the largest piece of any layer. Raises if vLLM has changed."""
    module: Any = importlib.import_module(_MODULE)
    cases = module._get_grouped_gemm_params
    if not isinstance(cases, _Cases):
        cases = module._get_grouped_gemm_params = _Cases(cases, module.get_dp_group)
    cases.piece_tokens = max(cases.piece_tokens, piece_tokens)


class _Cases:
    """Takes the place of the function that lists the sizes to warm up."""

    def __init__(self, original: Callable[..., Any], dp_group: Callable[[], Any]) -> None:
        self.piece_tokens = 0
        self._original = original
        self._dp_group = dp_group
        self._names = parameter_names(original, known=_NAMES, needed=_NAMES)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        arguments = by_name(self._names, positional, named)
        rank_tokens = ceil_div(self.piece_tokens, self._dp_group().world_size)  # vLLM multiplies by the ranks
        return self._original(**arguments | {"max_tokens": min(arguments["max_tokens"], rank_tokens)})
