"""The tensors that a MoE layer takes, laid out as checkpoints store them."""

import pkgutil
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch

from moe_autotune.core.errors import InputError
from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.codec import Codec, Layout
from moe_autotune.core.problem import Problem

DTYPES = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16, Precision.FP32: torch.float32}


class Batch(NamedTuple):
    """Contiguous inputs for T tokens. Some kernels also take other types of ids and weights."""

    hidden: torch.Tensor  # [T, H]
    topk_ids: torch.Tensor  # [T, k] int32, global expert ids
    topk_weights: torch.Tensor  # [T, k] float32

    def rows(self, index: slice | torch.Tensor) -> "Batch":
        return Batch(self.hidden[index], self.topk_ids[index], self.topk_weights[index])


class QuantizedBatch(NamedTuple):
    """A `Batch` whose hidden states an engine has already turned into FP8. Only `TritonRunner` takes it.

    A scale multiplies a stored value to give the real one. `hidden_scale` is float32, with any strides:

    | problem | hidden_scale |
    |---|---|
    | fp8 | one value, which takes the place of `gate_up.input_scale` |
    | fp8, per channel | [T] or [T, 1], or one value |
    | fp8_block | [T, H/128], by row as vLLM has it or by column as SGLang has it |

    `hidden` and `hidden_scale` may have rows past the T of `topk_ids`, which SGLang adds as padding.
    """

    hidden: torch.Tensor  # [T, H] e4m3
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    hidden_scale: torch.Tensor

    def rows(self, index: slice | torch.Tensor) -> "QuantizedBatch":
        is_shared = self.hidden_scale.numel() == 1
        scale = self.hidden_scale if is_shared else self.hidden_scale[index]
        return QuantizedBatch(self.hidden[index], self.topk_ids[index], self.topk_weights[index], scale)


@dataclass(frozen=True, eq=False)
class Projection:
    """One GEMM's weights for e local experts. Every scale multiplies a stored value to give the real one.

    | precision | weight | scale | others |
    |---|---|---|---|
    | bf16, fp16, fp32 | [e, rows, K] | | |
    | fp8 | e4m3 [e, rows, K] | fp32 [e] | input_scale |
    | fp8, per channel | e4m3 [e, rows, K] | fp32 [e, rows] | |
    | fp8_block | e4m3 [e, rows, K] | fp32 [e, rows/128, K/128] | |
    | nvfp4 | uint8 [e, rows, K/2], low nibble first | e4m3 [e, rows, K/16] | global_scale, input_scale |
    | mxfp4 | uint8 [e, rows, K/2], low nibble first | uint8 exponents [e, rows, K/32] | |
    | int4 | int32 [e, rows, K/8], low nibble first, 8 for zero | bf16 [e, rows, K/group size] | |
    """

    weight: torch.Tensor
    scale: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None  # fp32 [e]
    input_scale: torch.Tensor | None = None  # fp32 [], the calibrated scale of this GEMM's input
    bias: torch.Tensor | None = None  # [e, rows], in the type of the hidden states

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f.name: tensor for f in fields(self) if (tensor := getattr(self, f.name)) is not None}


class ExpertWeights(NamedTuple):
    gate_up: Projection  # rows = 2I with the gate rows first, or I when ungated; K = H
    down: Projection  # rows = H; K = I

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor by a flat name, such as `gate_up_weight` or `down_input_scale`."""
        return {f"{gemm}_{name}": t for gemm, part in self._asdict().items() for name, t in part.tensors().items()}


def codec_of(problem: Problem) -> Codec:
    codec_class = pkgutil.resolve_name(problem.format.codec)
    return codec_class(problem.format, problem.per_channel)


def hidden_dtype(problem: Problem) -> torch.dtype:
    return DTYPES[problem.hidden_precision]


def gemm_sizes(problem: Problem) -> dict[str, tuple[int, int]]:
    """Rows and K of each projection."""
    return {"gate_up": (problem.up_size, problem.hidden_size), "down": (problem.hidden_size, problem.intermediate_size)}


def projection_layout(problem: Problem, rows: int, depth: int) -> Layout:
    """The shape and dtype of each tensor of a `Projection` whose K is `depth`."""
    experts = problem.num_local_experts
    layout = codec_of(problem).layout(experts, rows, depth)
    if problem.has_bias:
        layout["bias"] = ((experts, rows), hidden_dtype(problem))
    return layout


def check_weights(problem: Problem, weights: ExpertWeights) -> None:
    """Raise an `InputError` unless the weights are what the problem describes, all on one device."""
    for (gemm, sizes), projection in zip(gemm_sizes(problem).items(), weights, strict=True):
        layout, given = projection_layout(problem, *sizes), projection.tensors()
        for name in given.keys() - layout.keys():
            raise InputError(f"{gemm} has a {name}, which this problem does not take: {problem}.")
        for name, (shape, dtype) in layout.items():
            tensor, wanted = given.get(name), f"{dtype} {list(shape)}"
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"{gemm} needs a {wanted} tensor as its {name}. Pass Projection(weight, {name}=...).")
            if (tuple(tensor.shape), tensor.dtype) != (shape, dtype):
                raise InputError(
                    f"{gemm}'s {name} is {tensor.dtype} {list(tensor.shape)}, but must be {wanted} for {problem}."
                )
            if tensor.device != (device := weights.gate_up.weight.device):
                raise InputError(f"{gemm}'s {name} is on {tensor.device}. Move it to {device}, with gate_up.")
