"""Runs and compiles the tactics of our Triton kernels."""

import torch

from moe_autotune.backends.runner import Packed, Runner
from moe_autotune.backends.space import Compiled
from moe_autotune.backends.triton.compiler import cannot_build
from moe_autotune.backends.triton.space import TritonSpace
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.versions import installed_versions
from moe_autotune.kernels.triton.binaries import compiling_for, resources
from moe_autotune.kernels.triton.layer import POINTER_ALIGNMENT_BYTES, Layer
from moe_autotune.kernels.weights import (
    Batch,
    ExpertWeights,
    QuantizedBatch,
    gemm_sizes,
    hidden_dtype,
    projection_layout,
)


class TritonRunner(Runner[TritonSpace]):
    """Beside a `Batch`, it runs a `QuantizedBatch`, with any tactic and the same workspace.

        runner.load(tactic, packed, quantized_hidden=True)  # before a graph is captured
        batch = QuantizedBatch(hidden_fp8, topk_ids, topk_weights, hidden_scale)
        runner.run(tactic, packed, batch, out, workspace, first_expert)  # out is bf16

    `packed` then needs no `gate_up_input_scale`, and `out` may be the tensor that was quantized.
    """

    def __init__(self, space: TritonSpace, device: torch.device) -> None:
        super().__init__(space, device)
        self._layers: dict[tuple[object, ...], Layer] = {}

    def prepare(self) -> None:
        """Also for results that an earlier release of ours tuned with this Triton."""
        if reason := self.space.unavailable(installed_versions()):
            raise UnavailableError(f"The triton backend {reason}. Upgrade Triton, with the torch that it belongs to.")

    def routing_dtypes(self) -> tuple[torch.dtype, ...]:
        """Routers give these, and converting them would cost a decode step two more launches."""
        return *super().routing_dtypes(), torch.int64, hidden_dtype(self.problem)

    def cannot_run(self, tactic: Tactic) -> str | None:
        return cannot_build(self.space.schedule(tactic))

    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        """The kernels read the checkpoint's layout, so this copies only views that they cannot read well."""
        return {
            name: tensor if _readable(name, tensor) else tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in weights.tensors().items()
        }

    def run(
        self,
        tactic: Tactic,
        packed: Packed,
        batch: Batch | QuantizedBatch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        layer = self._kept_layer(tactic, packed, isinstance(batch, QuantizedBatch))
        layer.run(packed, batch, out, workspace, first_expert)

    def load(self, tactic: Tactic, packed: Packed, quantized_hidden: bool = False) -> None:
        """Build and load all that `run` launches for the tactic, at any size. The GPU must be the current one."""
        self._kept_layer(tactic, packed, quantized_hidden).load()

    def build(self, tactic: Tactic, tokens: int, index: int) -> Compiled:
        with compiling_for(self.space.device.arch):
            layer = self.layer(tactic)
            launch = layer.meta_launches(1)[index]
            return Compiled(*resources(layer.compile(launch)))

    def layer(self, tactic: Tactic, packed: Packed | None = None, quantized_hidden: bool = False) -> Layer:
        """For weights laid out as `packed`, or else contiguous."""
        packed = packed or {
            f"{gemm}_{name}": torch.empty(shape, dtype=dtype, device="meta")
            for gemm, sizes in gemm_sizes(self.problem).items()
            for name, (shape, dtype) in projection_layout(self.problem, *sizes).items()
        }
        return Layer(self.problem, self.space.schedule(tactic), packed, self.space.device.sm_count, quantized_hidden)

    def _kept_layer(self, tactic: Tactic, packed: Packed, quantized_hidden: bool) -> Layer:
        key = tactic, packed["gate_up_weight"].stride(), packed["down_weight"].stride(), quantized_hidden
        if (layer := self._layers.get(key)) is None:
            layer = self._layers[key] = self.layer(tactic, packed, quantized_hidden)
        return layer


def _readable(name: str, tensor: torch.Tensor) -> bool:
    if not name.endswith("_weight"):
        return tensor.is_contiguous()
    # Tensor cores take a transposed matrix only in 16 bits.
    dense = tensor.stride(2) == 1 or (tensor.stride(1) == 1 and tensor.element_size() == 2)
    multiple = POINTER_ALIGNMENT_BYTES // tensor.element_size()
    # Unaligned rows load a value at a time. A copy mends that, unless it is their own length that is unaligned.
    ragged = any(stride % multiple for stride in tensor.stride() if stride != 1) and tensor.shape[2] % multiple == 0
    return dense and not ragged and tensor.data_ptr() % POINTER_ALIGNMENT_BYTES == 0
