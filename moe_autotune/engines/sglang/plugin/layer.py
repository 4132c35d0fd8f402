"""One of SGLang's `FusedMoE` layers, in our terms."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from moe_autotune.core.environment import current_environment
from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.engines.plugin.own_kernels import FLOAT_PRECISIONS
from moe_autotune.engines.sglang.kernels import SCRATCH, TUNED_BY
from moe_autotune.engines.triton.runner import replaced
from moe_autotune.server import scratch
from moe_autotune.server.kernel import Kernel
from moe_autotune.server.pieces import KernelContext


def context_of(layer: Any) -> KernelContext:
    from sglang.srt.layers.moe.utils import get_moe_a2a_backend
    from sglang.srt.runtime_context import get_lora

    exchange = get_moe_a2a_backend().value
    return KernelContext(
        kernel=_runner_name(layer),
        exchange=None if exchange == "none" else exchange,
        has_lora=bool(get_lora().enable_lora or get_lora().lora_paths),
    )


def kernel_of(layer: Any) -> Kernel:
    """Only as far as its workspace depends on the layer."""
    config = layer.moe_runner_config
    weight = max(layer.parameters(), key=torch.numel)
    problem = Problem(
        num_experts=config.num_local_experts * layer.moe_ep_size,  # each rank has its own fused shared experts
        top_k=config.top_k,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size_per_partition,
        precision=_precision(layer, weight),
        activation=Activation() if config.is_gated else Activation("relu2", gated=False),
        ep_size=layer.moe_ep_size,
        tp_size=layer.moe_tp_size,
    )
    name = _runner_name(layer)
    return Kernel(
        name=name,
        problem=problem,
        device=current_environment(weight.device).device,
        hidden_size=problem.hidden_size,
        intermediate_size=problem.intermediate_size,
        scratch=SCRATCH.get(name, scratch.two_buffers),
        backend=TUNED_BY.get(name),
    )


def find_output_pool() -> Callable[[], Any]:
    """Gives the context in which SGLang's runners allocate an output, so that the all-reduce can read it in place."""
    from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
    from sglang.srt.layers.dp_attention import is_allocation_symmetric
    from sglang.srt.runtime_context import get_parallel

    return lambda: use_symmetric_memory(get_parallel().tp_group, not is_allocation_symmetric())


def without_symmetric_memory() -> AbstractContextManager[None]:
    """All ranks must allocate from that pool together, so what one rank does alone must keep out of it."""
    from sglang.srt.distributed.device_communicators import pynccl_allocator

    return replaced(pynccl_allocator, is_symmetric_memory_enabled=lambda: False)


def _runner_name(layer: Any) -> str:
    """Some quantization methods run a kernel of their own, and name no runner."""
    backend = layer.runner_backend
    return type(layer.quant_method).__name__ if backend is None else backend.value


def _precision(layer: Any, weight: torch.Tensor) -> Precision:
    if weight.dtype == torch.float8_e4m3fn:
        return Precision.FP8_BLOCK if hasattr(layer, "w13_weight_scale_inv") else Precision.FP8
    if hasattr(layer, "w13_weight_scale_2"):
        return Precision.NVFP4
    return FLOAT_PRECISIONS[layer.moe_runner_config.params_dtype]
