"""vLLM's experts classes, and which layers each accepts (its `fused_moe/experts/`).

FlashInfer, DeepGEMM, Humming and OpenAI's Triton kernels are taken to be installed, as in vLLM's own image.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from moe_autotune.core.device import Device, Family
from moe_autotune.core.problem import Activation, Problem
from moe_autotune.server import scratch
from moe_autotune.server.kernel import Scratch
from moe_autotune.server.model import Router

ALL_GATHER = "allgather_reducescatter"
ONE_SIDED = "flashinfer_nvlink_one_sided"
HIGH_THROUGHPUT = "deepep_high_throughput"
DEEPEP_V2 = "deepep_v2"
ACTIVATION_NAMES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh", "relu2": "relu2_no_mul"}
_TWO_SIDED = ("flashinfer_nvlink_two_sided", "flashinfer_all2allv")


class Scheme(Enum):
    """The forms of a GEMM's weights and input that vLLM tells apart."""

    FLOAT = "unquantized weights"
    FP8_STATIC = "FP8 with calibrated scales"
    FP8_DYNAMIC = "FP8 with dynamic scales"
    FP8_CHANNEL = "FP8 with per-channel scales"
    FP8_BLOCK = "FP8 in blocks of 128"
    FP8_SPLIT_BLOCK = "FP8 in blocks that TP has split"
    FP8_WEIGHTS = "FP8 weights with 16-bit inputs"
    NVFP4 = "NVFP4"
    NVFP4_WEIGHTS = "NVFP4 weights with 16-bit inputs"
    MXFP4_WEIGHTS = "MXFP4 weights with 16-bit inputs"
    MXFP4_MXFP8 = "MXFP4 weights with MXFP8 inputs"
    MXFP4_FP8 = "MXFP4 weights with FP8 inputs"
    MXFP4 = "MXFP4 weights and inputs"
    INT4 = "int4"


@dataclass(frozen=True, kw_only=True)
class LayerFacts:
    """What vLLM's selection asks of a MoE layer."""

    problem: Problem
    device: Device
    scheme: Scheme
    activation: str  # vLLM's name
    router: Router
    all2all: str | None  # None where ranks do not send tokens to each other's experts
    is_batched: bool
    has_dp: bool
    has_eplb: bool
    is_sequence_parallel: bool
    has_lora: bool
    group_size: int  # of int4 scales


@dataclass(frozen=True, kw_only=True)
class Experts:
    """One class, with what it accepts. None accepts anything."""

    cls: str
    name: str  # its value of --moe-backend
    schemes: Mapping[Scheme, Collection[Family]]  # and the GPUs on which it runs each
    scratch: Scratch
    activations: Collection[str] | None = None
    routers: Collection[Router] | None = None  # only monolithic kernels, which route by themselves, have a list
    takes_layout: Callable[[LayerFacts], bool] = field(default=lambda layer: True)
    objection: Callable[[LayerFacts], str | None] = field(default=lambda layer: None)  # any rule of its own
    is_batched: bool = False
    takes_padded_rows: bool = False  # as DeepEP v2 delivers them
    takes_lora: bool = False
    keeps_workspace: bool = True  # in vLLM's workspace manager

    def refusal(self, layer: LayerFacts) -> str | None:
        """Why it cannot run the layer, to follow its name in a sentence."""
        if layer.scheme not in self.schemes:
            return f"does not take {layer.scheme.value}"
        if layer.device.family not in self.schemes[layer.scheme]:
            return f"does not run {layer.scheme.value} on this GPU"
        if self.activations is not None and layer.activation not in self.activations:
            return f"has no {layer.problem.activation.name} activation"
        takes_rows = self.is_batched == layer.is_batched and (self.takes_padded_rows or layer.all2all != DEEPEP_V2)
        if not takes_rows or not self.takes_layout(layer):
            return "does not run in this parallel layout" + (f", with {layer.all2all}" if layer.all2all else "")
        if self.routers is not None and layer.router not in self.routers:
            return "does not have this model's router"
        if layer.has_lora and not self.takes_lora:
            return "does not take LoRA"
        return self.objection(layer)


_HOPPER = (Family.HOPPER,)
_BLACKWELL = (Family.BLACKWELL,)
_WITH_FP4 = (Family.BLACKWELL, Family.RTX_BLACKWELL)
_FROM_HOPPER = (Family.HOPPER, *_WITH_FP4)
_WITH_FP8 = (Family.ADA, *_FROM_HOPPER)
_ANY_GPU = (Family.BEFORE_AMPERE, Family.AMPERE, *_WITH_FP8)

_FP8_TENSOR_SCHEMES = (Scheme.FP8_STATIC, Scheme.FP8_DYNAMIC, Scheme.FP8_CHANNEL)
_FP8_SCHEMES = (*_FP8_TENSOR_SCHEMES, Scheme.FP8_BLOCK)
# These kernels dequantize the weights and leave the input in 16 bits, whatever the checkpoint says.
_DEQUANTIZED = dict.fromkeys(
    (*_FP8_SCHEMES, Scheme.FP8_WEIGHTS, Scheme.NVFP4, Scheme.NVFP4_WEIGHTS, Scheme.MXFP4_WEIGHTS, Scheme.INT4), _ANY_GPU
)
_GATED = ("silu", "gelu", "gelu_tanh", "situ", "swigluoai", "swigluoai_uninterleave")
_SIGMOIDS = (Router.SIGMOID, Router.GROUPED_SIGMOID)
_TRTLLM_ROUTERS = (Router.SOFTMAX, *_SIGMOIDS, Router.LLAMA4)
_MOST_SORTED_EXPERTS = 992
_MOST_ROUTED_EXPERTS = 2048


def activation_name(activation: Activation) -> str:
    """vLLM's, where the gate rows come first."""
    if (activation.alpha, activation.beta) != (1, 0):
        return "swigluoai_uninterleave"
    return ACTIVATION_NAMES[activation.name]


def _gathers(layer: LayerFacts) -> bool:
    """Whether every rank sees every token."""
    return layer.all2all in (None, ALL_GATHER)


def _gathers_without_eplb(layer: LayerFacts) -> bool:
    return _gathers(layer) and not layer.has_eplb


def _sends_nothing(layer: LayerFacts) -> bool:
    return layer.all2all is None and not layer.has_eplb


def _is_alone(layer: LayerFacts) -> bool:
    return _sends_nothing(layer) and not layer.has_dp


def _without(*all2alls: str) -> Callable[[LayerFacts], bool]:
    return lambda layer: layer.all2all not in all2alls


def _sort_objection(layer: LayerFacts) -> str | None:
    if layer.problem.num_experts > _MOST_SORTED_EXPERTS:
        return f"sorts at most {_MOST_SORTED_EXPERTS} experts"
    return None


def _routing_objection(layer: LayerFacts) -> str | None:
    if layer.problem.num_experts > _MOST_ROUTED_EXPERTS:
        return f"routes to at most {_MOST_ROUTED_EXPERTS:,} experts"
    return None


def _trtllm_fp8_objection(layer: LayerFacts) -> str | None:
    has_blocks = layer.scheme is Scheme.FP8_BLOCK
    if layer.problem.activation.has_constants and not has_blocks:
        return "clamps the activation only with block scales"
    return _routing_objection(layer)


def _trtllm_monolithic_fp8_objection(layer: LayerFacts) -> str | None:
    if layer.router is Router.LLAMA4 and layer.scheme is Scheme.FP8_BLOCK:
        return "has this model's router only without block scales"
    return _trtllm_fp8_objection(layer)


def _trtllm_lora_objection(layer: LayerFacts) -> str | None:
    if layer.router in (Router.SIGMOID, Router.OTHER):
        return "does not have this model's router"
    return "needs a shard that is a multiple of 128" if layer.problem.intermediate_size % 128 else None


def _cutedsl_objection(layer: LayerFacts) -> str | None:
    if layer.problem.hidden_item_bytes != 2:
        return "runs in 16 bits only"
    if layer.problem.has_bias:
        return "does not take biases"
    return "needs a hidden size that is a multiple of 8" if layer.problem.hidden_size % 8 else None


def _marlin_objection(layer: LayerFacts) -> str | None:
    if layer.scheme is not Scheme.INT4:
        return None
    if layer.group_size not in (-1, 32, 64, 128):
        return f"does not take groups of {layer.group_size}"
    if layer.problem.intermediate_size % layer.group_size:
        return f"needs a shard of whole groups of {layer.group_size}, not of {layer.problem.intermediate_size}"
    return "needs a hidden size that is a multiple of 128" if layer.problem.hidden_size % 128 else None


TRITON = Experts(
    cls="TritonExperts",
    name="triton",
    schemes={Scheme.FLOAT: _ANY_GPU, **dict.fromkeys((*_FP8_SCHEMES, Scheme.FP8_SPLIT_BLOCK), _WITH_FP8)},
    scratch=scratch.two_buffers,
    objection=_sort_objection,
    takes_padded_rows=True,
    takes_lora=True,
)
TRITON_BATCHED = Experts(
    cls="BatchedTritonExperts",
    name="triton",
    schemes={Scheme.FLOAT: _ANY_GPU, **dict.fromkeys(_FP8_SCHEMES, _WITH_FP8)},
    scratch=scratch.two_buffers,
    is_batched=True,
)
TRITON_INT4 = replace(
    TRITON,
    cls="TritonWNA16Experts",
    schemes={Scheme.INT4: _ANY_GPU},
    takes_layout=_without(ONE_SIDED, *_TWO_SIDED),
)
OPENAI = Experts(
    cls="OAITritonExperts",
    name="triton",
    schemes={Scheme.MXFP4_WEIGHTS: _FROM_HOPPER},
    scratch=scratch.fused_activation,
    activations=("swigluoai",),
    keeps_workspace=False,
)
OPENAI_MONOLITHIC = replace(
    OPENAI, cls="OAITritonMxfp4ExpertsMonolithic", routers=(Router.SOFTMAX,), takes_layout=_is_alone
)

FLASHINFER_CUTLASS = Experts(
    cls="FlashInferExperts",
    name="flashinfer_cutlass",
    schemes={
        **dict.fromkeys((Scheme.FLOAT, Scheme.FP8_STATIC), _FROM_HOPPER),
        **dict.fromkeys((Scheme.FP8_BLOCK, Scheme.MXFP4_WEIGHTS), _HOPPER),
        **dict.fromkeys((Scheme.NVFP4, Scheme.MXFP4_MXFP8), _WITH_FP4),
    },
    scratch=scratch.two_buffers,
    activations=("silu", "gelu_tanh", "relu2_no_mul", "swigluoai", "swigluoai_uninterleave"),
    keeps_workspace=False,
)
CUTEDSL_HOPPER = Experts(
    cls="FlashInferCuteDSLSm90Experts",
    name="flashinfer_cutedsl",
    schemes={Scheme.FLOAT: _HOPPER},
    scratch=scratch.fused_activation,
    activations=("silu", "swigluoai", "swigluoai_uninterleave", "situ", "gelu_tanh", "relu2_no_mul"),
    takes_layout=_gathers,
    objection=_cutedsl_objection,
    keeps_workspace=False,
)
CUTEDSL_NVFP4 = Experts(
    cls="FlashInferCuteDSLExperts",
    name="flashinfer_cutedsl",
    schemes={Scheme.NVFP4: _BLACKWELL},
    scratch=scratch.fused_activation,
    activations=("silu", "swigluoai", "swigluoai_uninterleave", "situ", "relu2_no_mul"),
    keeps_workspace=False,
)
CUTEDSL_BATCHED = replace(
    CUTEDSL_NVFP4,
    cls="FlashInferCuteDSLBatchedExperts",
    scratch=scratch.two_buffers,
    activations=("silu",),
    objection=lambda layer: "has no clamp in its batched form" if layer.problem.activation.limit else None,
    is_batched=True,
    keeps_workspace=True,
)

TRTLLM_BF16 = Experts(
    cls="TrtLlmBf16ExpertsModular",
    name="flashinfer_trtllm",
    schemes={Scheme.FLOAT: _BLACKWELL},
    scratch=scratch.fused_activation,
    activations=("silu", "relu2_no_mul"),
    takes_layout=lambda layer: not (_gathers(layer) or layer.all2all == HIGH_THROUGHPUT or layer.has_eplb),
    objection=_routing_objection,
    takes_padded_rows=True,
    keeps_workspace=False,
)
TRTLLM_BF16_MONOLITHIC = replace(
    TRTLLM_BF16, cls="TrtLlmBf16ExpertsMonolithic", routers=_TRTLLM_ROUTERS, takes_layout=_gathers_without_eplb
)
TRTLLM_BF16_LORA = replace(
    TRTLLM_BF16,
    cls="TrtLlmBf16LoRAExperts",
    activations=("silu",),
    takes_layout=_gathers_without_eplb,
    objection=_trtllm_lora_objection,
    takes_padded_rows=False,
    takes_lora=True,
)
TRTLLM_FP8 = replace(
    TRTLLM_BF16,
    cls="TrtLlmFp8ExpertsModular",
    schemes={Scheme.FP8_BLOCK: _BLACKWELL},
    activations=("silu", "swigluoai_uninterleave", "relu2_no_mul"),
    takes_layout=lambda layer: _gathers(layer) or layer.all2all in (DEEPEP_V2, ONE_SIDED, *_TWO_SIDED),
    objection=_trtllm_fp8_objection,
)
TRTLLM_FP8_MONOLITHIC = replace(
    TRTLLM_FP8,
    cls="TrtLlmFp8ExpertsMonolithic",
    schemes=dict.fromkeys((Scheme.FP8_BLOCK, Scheme.FP8_STATIC), _BLACKWELL),
    routers=_TRTLLM_ROUTERS,
    takes_layout=lambda layer: _gathers_without_eplb(layer) and not layer.is_sequence_parallel,
    objection=_trtllm_monolithic_fp8_objection,
)
TRTLLM_NVFP4 = Experts(
    cls="TrtLlmNvFp4ExpertsModular",
    name="flashinfer_trtllm",
    schemes={Scheme.NVFP4: _BLACKWELL},
    scratch=scratch.fused_activation,
    activations=("silu", "relu2_no_mul", "gelu", "gelu_tanh", "swigluoai_uninterleave", "situ"),
    takes_padded_rows=True,
    keeps_workspace=False,
)
TRTLLM_NVFP4_MONOLITHIC = replace(
    TRTLLM_NVFP4, cls="TrtLlmNvFp4ExpertsMonolithic", routers=_TRTLLM_ROUTERS, takes_layout=_sends_nothing
)
TRTLLM_MXFP4 = replace(
    TRTLLM_NVFP4,
    cls="TrtLlmMxfp4ExpertsModular",
    schemes={Scheme.MXFP4_WEIGHTS: _BLACKWELL},
    activations=("silu", "swigluoai", "situ"),
)
TRTLLM_MXFP4_MXFP8 = replace(
    TRTLLM_MXFP4, cls="TrtLlmMxfp4Mxfp8ExpertsModular", schemes={Scheme.MXFP4_MXFP8: _BLACKWELL}
)
TRTLLM_MXFP4_MONOLITHIC = replace(
    TRTLLM_MXFP4,
    cls="TrtLlmMxfp4ExpertsMonolithic",
    schemes=dict.fromkeys((Scheme.MXFP4_WEIGHTS, Scheme.MXFP4_MXFP8), _BLACKWELL),
    routers=(Router.SOFTMAX, Router.GROUPED_SIGMOID),
    takes_layout=_is_alone,
)
TRTLLM_MXFP4_LORA = replace(
    TRTLLM_MXFP4,
    cls="TrtLlmMxfp4LoRAExperts",
    activations=("silu", "swigluoai"),
    takes_layout=_is_alone,
    takes_lora=True,
)
TRTLLM_INT4 = replace(
    TRTLLM_NVFP4,
    cls="TrtLlmMxint4ExpertsMonolithic",
    schemes={Scheme.INT4: _BLACKWELL},
    activations=("silu", "swigluoai"),
    routers=(Router.SOFTMAX, Router.GROUPED_SIGMOID, Router.LLAMA4),
    takes_layout=_gathers_without_eplb,
    objection=lambda layer: None if layer.group_size == 32 else "takes groups of 32 only",
)

CUTLASS_FP8 = Experts(
    cls="TritonOrCutlassExperts",
    name="cutlass",
    schemes=dict.fromkeys(_FP8_TENSOR_SCHEMES, (Family.HOPPER, Family.BLACKWELL)),
    scratch=scratch.two_buffers,
    activations=_GATED,
    takes_layout=_without(ONE_SIDED, HIGH_THROUGHPUT, *_TWO_SIDED),
)
CUTLASS_FP8_BATCHED = replace(CUTLASS_FP8, cls="CutlassBatchedExpertsFp8", is_batched=True)
CUTLASS_NVFP4 = replace(
    CUTLASS_FP8,
    cls="CutlassExpertsFp4",
    schemes={Scheme.NVFP4: _WITH_FP4},
    scratch=scratch.fp4_cutlass,
    activations=None,
)
CUTLASS_MXFP4 = replace(CUTLASS_NVFP4, cls="CutlassExpertsMxfp4", schemes={Scheme.MXFP4: _BLACKWELL})

DEEP_GEMM = Experts(
    cls="TritonOrDeepGemmExperts",
    name="deep_gemm",
    schemes={Scheme.FP8_BLOCK: _FROM_HOPPER},
    scratch=scratch.deep_gemm,
    activations=("silu", "swigluoai_uninterleave"),
    takes_padded_rows=True,
)
DEEP_GEMM_BATCHED = replace(
    DEEP_GEMM, cls="BatchedDeepGemmExperts", scratch=scratch.two_buffers, activations=("silu",), is_batched=True
)
DEEP_GEMM_FP4 = replace(
    DEEP_GEMM,
    cls="DeepGemmFP4Experts",
    schemes={Scheme.MXFP4_FP8: _WITH_FP4},
    activations=("silu", "situ"),
    takes_layout=_without(ONE_SIDED, *_TWO_SIDED),
)

MARLIN = Experts(
    cls="MarlinExperts",
    name="marlin",
    schemes=_DEQUANTIZED,
    scratch=scratch.two_buffers,
    takes_layout=_without(*_TWO_SIDED),
    objection=_marlin_objection,
    takes_lora=True,
)
MARLIN_BATCHED = replace(MARLIN, cls="BatchedMarlinExperts", is_batched=True, takes_lora=False)
HUMMING_GROUPED = Experts(
    cls="HummingGroupedExperts",
    name="humming",
    schemes=_DEQUANTIZED,
    scratch=scratch.two_buffers,
    takes_layout=lambda layer: layer.problem.ep_size > 1,
    takes_padded_rows=True,
)
HUMMING_INDEXED = replace(
    HUMMING_GROUPED,
    cls="HummingIndexedExperts",
    scratch=scratch.indexed_humming,
    takes_layout=lambda layer: layer.problem.ep_size == 1,
)
