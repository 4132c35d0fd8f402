"""vLLM's experts classes: the value of --moe-backend that each answers to, and the scratch memory that it takes.

Which layers each accepts is in the generated rules. Those take FlashInfer, DeepGEMM, Humming and OpenAI's Triton
kernels to be installed, as in vLLM's own image.
"""

import functools
import re
from dataclasses import replace
from typing import NamedTuple

from moe_autotune.core.device import Device
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.server import scratch
from moe_autotune.server.kernel import Kernel, Scratch, unchecked_kernel

KERNEL_NAMES = (
    *("triton", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cutedsl"),
    *("deep_gemm", "cutlass", "marlin", "humming"),
)
_TUNED_BY = {"TritonExperts": "vllm_triton", "FlashInferExperts": "flashinfer_cutlass"}
ACTIVATION_NAMES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "relu2": "relu2_no_mul"}


class Experts(NamedTuple):
    """A family of classes."""

    pattern: str  # found in their names
    name: str  # their value of --moe-backend
    scratch: Scratch
    keeps_workspace: bool = True  # in vLLM's workspace manager


# The first that matches counts. In older releases, a quantization method that has a single kernel stands for it.
_FAMILIES = (
    Experts("^TrtLlm", "flashinfer_trtllm", scratch.fused_activation, keeps_workspace=False),
    Experts("^FlashInferCuteDSLBatched", "flashinfer_cutedsl", scratch.two_buffers),
    Experts("^FlashInferCuteDSL", "flashinfer_cutedsl", scratch.fused_activation, keeps_workspace=False),
    Experts("^FlashInferExperts$", "flashinfer_cutlass", scratch.two_buffers, keeps_workspace=False),
    Experts("^BatchedDeepGemm", "deep_gemm", scratch.two_buffers),
    Experts("^(TritonOr)?DeepGemm", "deep_gemm", scratch.deep_gemm),
    Experts("^CutlassExperts(Fp4|Mxfp4)", "cutlass", scratch.fp4_cutlass),
    Experts("^(TritonOr)?Cutlass", "cutlass", scratch.two_buffers),
    Experts("Marlin", "marlin", scratch.two_buffers),
    Experts("^HummingIndexed", "humming", scratch.indexed_humming),
    Experts("HummingGrouped", "humming", scratch.two_buffers),
    Experts("^OAITriton", "triton", scratch.fused_activation, keeps_workspace=False),
    Experts("^(Batched)?Triton(WNA16)?Experts$|WNA16(MoE)?Method$", "triton", scratch.two_buffers),
)


@functools.cache
def family_of(experts_class: str) -> Experts | None:
    return next((each for each in _FAMILIES if re.search(each.pattern, experts_class)), None)


def kernel_name(experts_class: str) -> str:
    """Its value of --moe-backend, or else the class's own name."""
    return family.name if (family := family_of(experts_class)) else experts_class


def kernel_of_class(experts_class: str, problem: Problem, device: Device) -> Kernel:
    """With no more padding than the problem has."""
    kernel = replace(unchecked_kernel(experts_class, problem, device), experts_class=experts_class)
    family = family_of(experts_class)
    if family is None:
        return kernel
    return replace(
        kernel,
        name=family.name,
        scratch=family.scratch,
        backend=_TUNED_BY.get(experts_class),
        keeps_workspace=family.keeps_workspace,
        is_monolithic="Monolithic" in experts_class,
        is_batched="Batched" in experts_class,
        checked=True,
    )


def activation_name(activation: Activation) -> str:
    """vLLM's, where the gate rows come first."""
    if (activation.alpha, activation.beta) != (1, 0):
        return "swigluoai_uninterleave"
    return ACTIVATION_NAMES[activation.name]
