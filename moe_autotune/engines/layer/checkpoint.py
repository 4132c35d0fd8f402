"""Our weights as a published checkpoint would hold them, for an engine's own loader to take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_autotune.core.formats import Precision
from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.formats.int4 import WHOLE_ROW
from moe_autotune.core.formats.int4.checkpoints import to_awq, to_gptq
from moe_autotune.core.formats.int4.codec import ZERO_POINT, pack_nibbles
from moe_autotune.core.problem import Problem
from moe_autotune.engines.layer.setup import ServerSetup
from moe_autotune.kernels.weights import ExpertWeights, Projection

COMPRESSED = "compressed-tensors"
LAYER_NAME = "model.layers.0.mlp.experts"

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointForm:
    """A published config lists its own model's modules, so this is the least one that leads to the same kernels."""

    problem: Problem
    setup: ServerSetup
    # A scale found over a whole batch cannot be checked row by row, so a layer that runs gets a calibrated one.
    is_calibrated: bool = True

    @property
    def method(self) -> str | None:
        """The engines' name for the quantization, or None if there is none."""
        problem, published = self.problem, self.setup.method
        if not problem.precision.quantized:
            return None
        if published == "compressed_tensors" or problem.per_channel:
            return COMPRESSED
        if problem.precision is Precision.NVFP4:
            return "modelopt_fp4"
        if problem.precision is Precision.MXFP4:
            return "mxfp4"
        if problem.format.is_fp8:
            return "modelopt" if published == "modelopt" and not problem.format.block_scaled else "fp8"
        if "awq" in published:
            return "awq"
        return "gptq" if published.startswith(("gptq", "auto", "moe_wna16")) else COMPRESSED

    @property
    def interleaves(self) -> bool:
        """Whether gate and up rows alternate, as only gpt-oss's do."""
        return bool(self.problem.has_bias and self.problem.activation.beta)

    @property
    def has_input_scales(self) -> bool:
        """Whether one FP8 scale serves a GEMM's whole input."""
        return self.problem.precision is Precision.FP8 and not self.problem.per_channel

    def config(self) -> dict[str, Any]:
        """Its `quantization_config`."""
        method, facts = self.method, self.problem.format
        config: dict[str, Any] = {"quant_method": method}
        if method == "fp8" and facts.block_scaled:
            config |= {"activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
        elif method == "fp8":
            config["activation_scheme"] = "dynamic" if self._finds_input_scales else "static"
        elif method == "modelopt":
            config |= {"quant_algo": "FP8", "ignore": []}
        elif method == "modelopt_fp4":
            algorithm = "W4A16_NVFP4" if self.setup.weights_only else "NVFP4"
            config |= {"quant_algo": algorithm, "group_size": facts.scale_group, "ignore": []}
        elif method == "awq":
            config |= {"bits": 4, "group_size": self._group_size, "zero_point": True, "version": "gemm"}
        elif method == "gptq":
            config |= {"bits": 4, "group_size": self._group_size, "desc_act": False}
            config["sym"] = not self.setup.has_zero_points
        elif method == COMPRESSED:
            config |= self._compressed_config()
        return config

    def load(
        self, layer: Any, weights: ExpertWeights, first_expert: int, respelt: Callable[[Tensors], Tensors] = dict
    ) -> None:
        """Fill the layer's parameters. Its loader must take the tensors as one rank's, and not cut them again."""
        for name, parameter in layer.named_parameters():
            if name.endswith(("weight", "weight_packed")):
                parameter.data.view(torch.uint8).zero_()  # loaders leave the padding as it was allocated
        for expert in range(self.problem.num_local_experts):
            for shard, stored in self._shards(weights, expert):
                for suffix, tensor in respelt(self._published(stored)).items():
                    name = f"w2_{suffix}" if shard == "w2" else f"w13_{suffix}"
                    parameter = getattr(layer, name, None)
                    if parameter is None:  # such as an input's scale, where the kernel finds its own
                        continue
                    if suffix.startswith("input"):
                        parameter.data.fill_(tensor)  # some kernels also want those of other ranks' experts
                    elif self.interleaves:
                        _copy_into_corner(parameter.data[expert], tensor)
                    else:
                        parameter.weight_loader(parameter, tensor, name, shard, first_expert + expert)

    def _shards(self, weights: ExpertWeights, expert: int) -> Iterator[tuple[str, Tensors]]:
        """One expert's matrices, under the engines' names: w1 is the gate, w3 the up and w2 the down projection."""
        gate_up = _of_expert(weights.gate_up, expert)
        if self.interleaves:
            yield "w13", {name: _interleaved(tensor) for name, tensor in gate_up.items()}
        elif self.problem.gated:
            yield "w1", {name: _half(tensor, 0) for name, tensor in gate_up.items()}
            yield "w3", {name: _half(tensor, 1) for name, tensor in gate_up.items()}
        else:
            yield "w1", gate_up
        yield "w2", _of_expert(weights.down, expert)

    def _published(self, stored: Tensors) -> Tensors:
        """One matrix's tensors, by the ends of their names in the checkpoint."""
        method = self.method
        bias = {"bias": stored["bias"]} if "bias" in stored else {}
        if method == "awq":
            return to_awq(stored["weight"], stored["scale"]) | bias
        if method == "gptq":
            return to_gptq(stored["weight"], stored["scale"], self._group_size) | bias
        if method == COMPRESSED and self.problem.format.is_four_bit:
            return self._compressed_four_bit(stored) | bias
        names = {"scale": "weight_scale", "global_scale": "weight_scale_2"}
        if method == "fp8" and self.problem.format.block_scaled:
            names["scale"] = "weight_scale_inv"
        if self.problem.per_channel:
            stored = {**stored, "scale": stored["scale"].unsqueeze(-1)}
        return {names.get(name, name): tensor for name, tensor in stored.items()}

    def _compressed_four_bit(self, stored: Tensors) -> Tensors:
        scale = stored["scale"]
        tensors = {"weight_packed": stored["weight"], "weight_scale": scale}
        if "global_scale" in stored:  # this format stores what divides a value, not what multiplies it
            tensors["weight_global_scale"] = 1 / stored["global_scale"]
            tensors["input_global_scale"] = 1 / stored["input_scale"]
        if self.setup.has_zero_points:
            nibbles = torch.full(scale.T.shape, ZERO_POINT, device=scale.device)
            tensors["weight_zero_point"] = pack_nibbles(nibbles).T.contiguous()
        return tensors

    @property
    def _group_size(self) -> int:
        return self.problem.format.scale_group or WHOLE_ROW

    def _compressed_config(self) -> dict[str, Any]:
        form, weights, inputs = self._compressed_scheme()
        shared = {"num_bits": self.problem.format.weight_bits, "type": "float", "symmetric": True}
        group = {"targets": ["Linear"], "weights": shared | weights, "input_activations": None}
        if inputs and not self.setup.weights_only:
            group["input_activations"] = shared | inputs
        return {"format": form, "config_groups": {"group_0": group}, "ignore": []}

    def _compressed_scheme(self) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """The format's name, and how weights and inputs are quantized."""
        problem = self.problem
        groups = {"strategy": "group", "group_size": problem.format.scale_group}
        if problem.precision is Precision.INT4:
            scales = groups if problem.format.scale_group else {"strategy": "channel"}
            return "pack-quantized", {**scales, "type": "int", "symmetric": not self.setup.has_zero_points}, {}
        if problem.precision is Precision.NVFP4:
            groups["strategy"] = "tensor_group"
            return "nvfp4-pack-quantized", groups, {**groups, "dynamic": "local"}
        if problem.precision is Precision.MXFP4:
            return "mxfp4-pack-quantized", groups, {**groups, "dynamic": True}
        if problem.format.block_scaled:
            blocks = {"strategy": "block", "block_structure": [FP8_BLOCK, FP8_BLOCK]}
            return "float-quantized", blocks, {"strategy": "group", "group_size": FP8_BLOCK, "dynamic": True}
        if problem.per_channel:
            return "float-quantized", {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
        return "float-quantized", {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": self._finds_input_scales}

    @property
    def _finds_input_scales(self) -> bool:
        return self.setup.has_dynamic_inputs and not self.is_calibrated


def _of_expert(projection: Projection, expert: int) -> Tensors:
    return {name: tensor[expert] if tensor.dim() else tensor for name, tensor in projection.tensors().items()}


def _half(tensor: Tensor, index: int) -> Tensor:
    """Of the rows. A scale for the whole matrix belongs to both halves."""
    return tensor.chunk(2)[index] if tensor.dim() else tensor


def _interleaved(tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1) if tensor.dim() else tensor


def _copy_into_corner(target: Tensor, source: Tensor) -> None:
    """As the engines' own loaders for gpt-oss do: any padding follows the last row and column."""
    target[tuple(map(slice, source.shape))] = source
