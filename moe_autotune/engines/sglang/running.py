"""The kernel behind a runner that a running SGLang has picked, described as `plan` describes it."""

from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.engines.sglang.kernels import SCRATCH, TUNED_BY
from moe_autotune.server import scratch
from moe_autotune.server.kernel import Kernel


def kernel_of_runner(name: str, padded: Problem, device: Device) -> Kernel:
    return Kernel(
        name=name,
        experts_class="",
        problem=padded,
        device=device,
        hidden_size=padded.hidden_size,
        intermediate_size=padded.intermediate_size,
        scratch=SCRATCH.get(name, scratch.two_buffers),
        backend=TUNED_BY.get(name),
    )
