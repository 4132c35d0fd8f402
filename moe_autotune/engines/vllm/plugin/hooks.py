"""Where the plugin enters vLLM. Each seam is checked first, and one that has changed is left as it is."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from moe_autotune.cache.selection import CacheSet
from moe_autotune.core.records import digest
from moe_autotune.core.variables import CACHE_VARIABLE, KERNELS_VARIABLE, WORKSPACE_VARIABLE
from moe_autotune.core.versions import installed_versions
from moe_autotune.engines.plugin.log import Log
from moe_autotune.engines.plugin.own_kernels import OwnKernels
from moe_autotune.engines.plugin.piece_check import PieceCheck
from moe_autotune.engines.plugin.request import read_bound
from moe_autotune.engines.plugin.seams import ChangedEngineError
from moe_autotune.engines.plugin.start import read_variable
from moe_autotune.engines.vllm.plugin.cutlass import TunedCall
from moe_autotune.engines.vllm.plugin.kernels import serve_own_kernels
from moe_autotune.engines.vllm.plugin.keys import AUTOTUNE_FILES, STARTUP_PLAN, salt_key
from moe_autotune.engines.vllm.plugin.layer import check_modular
from moe_autotune.engines.vllm.plugin.pieces import run_in_pieces
from moe_autotune.server.pieces import Bound

_KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.modular_kernel"
# vLLM binds the function to this name at import, so replacing it anywhere else would have no effect.
_CUTLASS_MODULE = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe"
_CUTLASS_NAME = "flashinfer_cutlass_fused_moe"
_MARK = "has_moe_autotune"  # vLLM may load a plugin, or wrap one experts object, more than once


def install(log: Log) -> None:
    bound = read_bound(log)
    kernels, read = None, []
    if source := read_variable(KERNELS_VARIABLE):
        kernels = OwnKernels(source, log)
        read.append(kernels.caches)
    if bound or kernels:
        with log.unless_changed(f"{WORKSPACE_VARIABLE} and {KERNELS_VARIABLE}"):
            _hook_kernels(functools.partial(_adapt, bound=bound, kernels=kernels, check=PieceCheck(), log=log))
    if source := read_variable(CACHE_VARIABLE):
        with log.unless_changed(CACHE_VARIABLE):
            read.append(_hook_cutlass(source, bound, log).caches)
    if bound or read:
        _salt_keys(bound, read, log)


def _hook_kernels(adapt: Callable[[Any], None]) -> None:
    """Every MoE layer's experts pass through this constructor, whichever kernel they run."""
    module = importlib.import_module(_KERNEL_MODULE)
    original = module.FusedMoEKernel.__init__
    if hasattr(original, _MARK):
        return
    check_modular(module.FusedMoEExpertsModular)
    _ = module.FusedMoEKernel.fused_experts

    @functools.wraps(original)
    def construct(kernel: Any, *positional: Any, **named: Any) -> None:
        original(kernel, *positional, **named)
        adapt(kernel.fused_experts)

    setattr(construct, _MARK, True)
    module.FusedMoEKernel.__init__ = construct


def _adapt(experts: Any, bound: Bound | None, kernels: OwnKernels | None, check: PieceCheck, log: Log) -> None:
    """Replace the methods of this one object, so that vLLM's questions about its class keep their answers."""
    if hasattr(experts, _MARK):
        return
    setattr(experts, _MARK, True)
    if kernels:
        try:
            serve_own_kernels(experts, kernels)
        except Exception as error:
            kernels.report_declined(error)
    if bound:
        try:
            run_in_pieces(experts, bound, check, log)
        except Exception as error:
            log.left_whole(type(experts).__name__, error)


def _hook_cutlass(source: str, bound: Bound | None, log: Log) -> TunedCall:
    module = importlib.import_module(_CUTLASS_MODULE)
    call = getattr(module, _CUTLASS_NAME)
    if _CUTLASS_NAME not in module.FlashInferExperts.apply.__code__.co_names:
        raise ChangedEngineError(f"FlashInferExperts.apply does not call {_CUTLASS_NAME}")
    if not isinstance(call, TunedCall):
        call = TunedCall(call, source, bound, log)
        setattr(module, _CUTLASS_NAME, call)
    return call


def _salt_keys(bound: Bound | None, read: list[CacheSet], log: Log) -> None:
    caches = [[results.cache for results in each.results] for each in read]
    salt = digest(bound, caches, installed_versions())
    with log.unless_changed("vLLM's autotune files"):
        salt_key(importlib.import_module(AUTOTUNE_FILES), salt, log)
    if os.environ.get("VLLM_ENABLE_STARTUP_PLAN", "0") != "0":
        with log.unless_changed("VLLM_ENABLE_STARTUP_PLAN"):
            salt_key(importlib.import_module(STARTUP_PLAN), salt, log)
