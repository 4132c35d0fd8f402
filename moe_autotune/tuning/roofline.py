"""The roofline: the least time that a layer can take at this device's measured bandwidth and GEMM rate."""

import statistics
from dataclasses import dataclass

import torch

from moe_autotune.kernels.weights import DTYPES
from moe_autotune.problem import Precision, Problem
from moe_autotune.tuning.timing import sample_us
from moe_autotune.units import MIB

# Tensor cores double their rate each time the operands halve. MXFP4 multiplies by FP8 activations.
_RATE_OVER_BF16 = {Precision.FP8: 2, Precision.FP8_BLOCK: 2, Precision.MXFP4: 2, Precision.NVFP4: 4}


@dataclass(frozen=True)
class Work:
    """What a batch asks of one rank, at the least."""

    flops: float
    moved_bytes: float


@dataclass(frozen=True)
class Roofline:
    bytes_per_s: float
    flops_per_s: float

    def latency_us(self, work: Work) -> float:
        return 1e6 * max(work.moved_bytes / self.bytes_per_s, work.flops / self.flops_per_s)


def layer_work(problem: Problem, topk_ids: torch.Tensor, first_expert: int) -> Work:
    """Each active expert's weights and each input row read once, and the output written once."""
    local = (topk_ids >= first_expert) & (topk_ids < first_expert + problem.num_local_experts)
    hidden_rows = int(local.any(1).sum()) + len(topk_ids)
    weight_bytes = len(topk_ids[local].unique()) * problem.expert_bytes
    return Work(
        flops=2.0 * int(local.sum()) * problem.expert_parameters,
        moved_bytes=weight_bytes + hidden_rows * problem.hidden_size * problem.hidden_item_bytes,
    )


def measure_roofline(problem: Problem, device: torch.device) -> Roofline:
    """Times a large read and a dense GEMM. Quantized rates are the bf16 rate times the hardware's nominal factor."""
    on_gpu = device.type == "cuda"
    stream = torch.ones((2048 if on_gpu else 256) * MIB // 4, device=device)
    bytes_per_s = 1e6 * stream.nbytes / statistics.median(sample_us(stream.sum, device, 7))
    del stream
    size, dtype = 8192 if on_gpu else 1024, DTYPES[problem.hidden_precision]
    # A CPU without 16-bit arithmetic is at its fastest in float32.
    rate = max(_gemm_flops_per_s(size, each, device) for each in ({dtype} if on_gpu else {dtype, torch.float32}))
    return Roofline(bytes_per_s, rate * _RATE_OVER_BF16.get(problem.precision, 1))


def _gemm_flops_per_s(size: int, dtype: torch.dtype, device: torch.device) -> float:
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)
    return 2e6 * size**3 / min(sample_us(lambda: torch.mm(a, b.T, out=out), device, 5))
