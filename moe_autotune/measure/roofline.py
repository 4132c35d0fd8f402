"""The roofline: the least time that a layer can take at this device's measured bandwidth and GEMM rate."""

import math
import statistics
from dataclasses import dataclass

import torch

from moe_autotune.core.device import Device
from moe_autotune.core.environment import describe_device
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import GIB, MIB
from moe_autotune.kernels.weights import DTYPES
from moe_autotune.measure.routing import Routing, routing_turns
from moe_autotune.measure.timing import sample_us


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
        return round(1e6 * max(work.moved_bytes / self.bytes_per_s, work.flops / self.flops_per_s), 4)


def layer_work(problem: Problem, routing: Routing, tokens: int, seed: int) -> Work:
    """Each active expert's weights and each input row read once, and the output written once.

    It is the mean over the routings that the meter takes turns with, on the busiest rank.
    """
    first_expert = problem.first_expert(problem.ep_ranks[0])
    flops, moved_bytes = [], []
    for ids in routing_turns(problem, routing, tokens, seed):
        local = (ids >= first_expert) & (ids < first_expert + problem.num_local_experts)
        hidden_bytes = (int(local.any(1).sum()) + tokens) * problem.hidden_size * problem.hidden_item_bytes
        flops.append(2.0 * int(local.sum()) * problem.expert_parameters)
        moved_bytes.append(len(ids[local].unique()) * problem.expert_bytes + hidden_bytes)
    return Work(statistics.fmean(flops), statistics.fmean(moved_bytes))


def measure_roofline(problem: Problem, device: torch.device, room_bytes: int = 2 * GIB) -> Roofline:
    """Times a large read and a dense GEMM, each within `room_bytes`.

    Quantized rates are the bf16 rate times the hardware's nominal factor.
    """
    on_gpu = device.type == "cuda"
    stream = torch.ones(min(room_bytes, 2 * GIB if on_gpu else 256 * MIB) // 4, device=device)
    bytes_per_s = 1e6 * stream.nbytes / min(sample_us(stream.sum, device, 5))
    del stream
    fitting = math.isqrt(room_bytes // 12)  # three square matrices, of float32 at the widest
    size, dtype = min(2 ** int(math.log2(max(fitting, 16))), 8192 if on_gpu else 512), DTYPES[problem.hidden_precision]
    # A CPU without 16-bit arithmetic is at its fastest in float32.
    rate = max(_gemm_flops_per_s(size, each, device) for each in ({dtype} if on_gpu else {dtype, torch.float32}))
    return Roofline(bytes_per_s, rate * rate_over_bf16(problem, describe_device(device)))


def rate_over_bf16(problem: Problem, device: Device) -> int:
    """Tensor cores double their rate each time that the wider operand halves."""
    # A GPU without FP4 tensor cores widens four-bit weights, and multiplies them in 16 bits.
    is_widened = problem.format.is_four_bit and device.is_gpu and not device.has_fp4
    return 1 if is_widened else max(16 // problem.format.input_bits, 1)


def _gemm_flops_per_s(size: int, dtype: torch.dtype, device: torch.device) -> float:
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)
    return 2e6 * size**3 / min(sample_us(lambda: torch.mm(a, b.T, out=out), device, 5))
