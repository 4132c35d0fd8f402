"""The MoE kernel that an engine runs for a job, the others that it would accept, and what each allocates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from moe_autotune.backends import make_space
from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.core.device import Device
from moe_autotune.core.problem import Problem
from moe_autotune.core.units import ceil_div
from moe_autotune.server.scratch import two_buffers

AUTO = "auto"  # as a value of the engine's kernel flag
UNKNOWN = "unknown"  # as a kernel's name, where the release's rules do not cover the job

Scratch = Callable[[Problem, int], int]  # a padded shard and a call's tokens, to bytes


class _EstimatedMemory(CallMemory):
    """Of a kernel that none of our backends describes, from the shapes of its buffers. Its problem is padded."""

    def quantized_input_bytes(self, tokens: int) -> list[int]:
        if not self.problem.format.quantizes_inputs:
            return []
        return [ceil_div(tokens * self.problem.hidden_size * self.problem.format.input_bits, 8)]


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One kernel, as the engine would run it for one job on one device."""

    name: str  # as the engine's kernel flag calls it
    experts_class: str = ""  # vLLM's class; empty for SGLang, and where the kernel is not `checked`
    problem: Problem  # the largest rank's shard, before the kernel pads it
    device: Device
    hidden_size: int  # after padding
    intermediate_size: int
    scratch: Scratch = field(compare=False)
    fp8_block: int | None = None  # the width of a block of scales along the intermediate size, if there are blocks
    backend: str | None = None  # ours that tunes this very kernel
    keeps_workspace: bool = False  # whether the engine allocates it once, and not in every call
    is_monolithic: bool = False  # whether it takes the router's logits and picks the experts itself
    is_batched: bool = False  # whether each expert gets a fixed number of rows
    checked: bool = True  # False if all we know is the name, so that its workspace is a guess
    risk: str | None = None  # on what the engine may refuse it that the job does not show, as sentences

    @cached_property
    def padded(self) -> Problem:
        """The shard as the kernel's weights hold it."""
        return replace(self.problem, hidden_size=self.hidden_size, intermediate_size=self.intermediate_size)

    @cached_property
    def memory(self) -> CallMemory:
        if self.backend:
            space = make_space(self.backend, self.problem, self.device)
            if not space.unsupported():
                return space.call_memory()
        workspace_bytes = partial(self.scratch, self.padded)
        return _EstimatedMemory(self.name, self.padded, self.device, workspace_bytes, workspace_tensors=2)

    def workspace_bytes(self, tokens: int) -> int:
        """Its scratch memory for one call, without the call's input and output."""
        return self.memory.workspace_bytes(tokens)


def unchecked_kernel(name: str, problem: Problem, device: Device) -> Kernel:
    """One that is known only by name, and so is taken to be among the neediest."""
    return Kernel(
        name=name,
        problem=problem,
        device=device,
        hidden_size=problem.hidden_size,
        intermediate_size=problem.intermediate_size,
        scratch=two_buffers,
        checked=False,
    )


@dataclass(frozen=True)
class Refusal:
    """Why an engine does not start, in whole sentences."""

    cause: str
    fix: str = ""
    blames_kernel_flag: bool = False  # whether the fix is to leave out the flag that names a kernel

    @property
    def reason(self) -> str:
        return f"{self.cause} {self.fix}".rstrip()


@dataclass(frozen=True, kw_only=True)
class KernelChoice:
    """What an engine makes of a job's MoE layer. `Job.kernels` gives it."""

    chosen: Kernel | None  # what the job's own flags lead to; None if the engine refuses them
    refusal: str | None
    default: Kernel | None  # what it runs without the kernel flag
    accepted: Mapping[str, Kernel]  # by the value of the kernel flag that gives each
    refused: Mapping[str, str]  # the other values that we can check, and why each fails

    @property
    def alternatives(self) -> tuple[Kernel, ...]:
        """The other kernels that the kernel flag could pick."""
        chosen = self.chosen.name if self.chosen else None
        return tuple(kernel for name, kernel in self.accepted.items() if name != chosen)
