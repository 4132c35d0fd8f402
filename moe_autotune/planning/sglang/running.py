"""The kernel behind a runner that a running SGLang has picked, described as `plan` describes it."""

from moe_autotune.device import Device
from moe_autotune.planning import scratch
from moe_autotune.planning.kernel import Kernel
from moe_autotune.planning.sglang.kernels import SCRATCH, TUNED_BY
from moe_autotune.problem import Problem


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
