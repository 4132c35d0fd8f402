"""The kernel behind an experts class that a running vLLM has picked, described as `plan` describes it."""

from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.engines.vllm.experts import TUNED_BY, family_of
from moe_autotune.server import scratch
from moe_autotune.server.kernel import Kernel


def kernel_name(experts_class: str) -> str:
    """Its value of --moe-backend, or else the class's own name."""
    return known.name if (known := family_of(experts_class)) else experts_class


def kernel_of_class(experts_class: str, padded: Problem, device: Device) -> Kernel:
    """A class that we do not know is taken to need as much as the Triton kernel, which is among the neediest."""
    known = family_of(experts_class)
    return Kernel(
        name=kernel_name(experts_class),
        experts_class=experts_class,
        problem=padded,
        device=device,
        hidden_size=padded.hidden_size,
        intermediate_size=padded.intermediate_size,
        scratch=known.scratch if known else scratch.two_buffers,
        backend=TUNED_BY.get(experts_class),
        checked=known is not None,
    )
