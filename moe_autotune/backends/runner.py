"""What every backend does with tensors: pack weights and run a tactic."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch

from moe_autotune.backends.space import Candidates, Compiled, Space
from moe_autotune.core.formats.kernel_rounding import DEFAULT_ROUNDING, Rounding
from moe_autotune.core.tactic import Tactic
from moe_autotune.kernels.weights import Batch, ExpertWeights, Projection

Packed = Mapping[str, torch.Tensor]
SpaceT = TypeVar("SpaceT", bound=Space)


class Runner(ABC, Generic[SpaceT]):
    """Runs one problem on one device. It holds no weights, so all layers of a model can share it."""

    def __init__(self, space: SpaceT, device: torch.device) -> None:
        self.space = space
        self.problem = space.problem
        self.device = device

    def routing_dtypes(self) -> tuple[torch.dtype, ...]:
        """The types of a batch's ids and router weights that `run` takes. Callers convert any other."""
        return torch.int32, torch.float32

    def prepare(self) -> None:
        """One-off work that may take many minutes, before any other method. Raises `UnavailableError`."""

    def roundings(self) -> tuple[Rounding, ...]:
        """How the kernel may round, the likeliest first. Its output is right if it matches the reference under one."""
        return (DEFAULT_ROUNDING,)

    def candidates(self, tokens: int) -> Candidates:
        """As `Space.candidates`, but from the installed library where only it knows them."""
        return self.space.candidates(tokens)

    def cannot_run(self, tactic: Tactic) -> str | None:
        """Why a tactic that `Space.rejects` admits cannot be from this installation. Its cache is then refused."""
        return None

    def missing_tool(self, tactic: Tactic) -> str | None:
        """What this machine lacks to run a sound tactic. The default then serves in its place."""
        return None

    def workspace_bytes(self, tokens: int) -> int:
        """The size of the buffer that `run` takes for up to `tokens`; 0 if the backend allocates for itself."""
        return self.space.workspace_bytes(tokens)

    def borrowed_bytes(self) -> int:
        """What the last call took from a buffer that the library keeps, which the allocator's peak does not show."""
        return 0

    def stage(self, batch: Batch, workspace: torch.Tensor) -> None:
        """For a runner that is only timed: turn a new batch into what `run` reads. This is not timed."""

    def collect(self, out: torch.Tensor) -> None:
        """For a runner that is only timed: write the output, if `run` left it elsewhere. This is not timed."""

    def notes(self, tokens: int) -> list[str]:
        """What the user should hear once about running up to `tokens`, such as an estimate that proved wrong.

        Not asked where the space `measures_candidates`.
        """
        return []

    def build(self, tactic: Tactic, tokens: int, index: int) -> Compiled:
        """Compile that one of `Space.builds` for `space.device`, into the compiler's cache on disk.

        Called on the meta device, without `prepare`, in a process that never launches a kernel.
        """
        raise NotImplementedError

    def compile(self, tactic: Tactic, tokens: int) -> Compiled:
        """All of the tactic's builds."""
        count = len(self.space.builds(tactic, tokens))
        return Compiled.worst(self.build(tactic, tokens, index) for index in range(count))

    @abstractmethod
    def pack(self, weights: ExpertWeights, *, consume: bool = False) -> Packed:
        """Checked weights in the form that `run` takes, sharing their memory where the layout allows.

        With `consume`, the weights may be rearranged in place and are of no further use to the caller.
        """

    @abstractmethod
    def run(
        self,
        tactic: Tactic,
        packed: Packed,
        batch: Batch,
        out: torch.Tensor,
        workspace: torch.Tensor,
        first_expert: int,
    ) -> None:
        """Overwrite all of `out` [T, H] with this rank's partial sum, for T of 1 or more.

        Ids outside the local experts, -1 included, add nothing. `workspace` is uint8 and holds garbage. On a GPU
        this never waits for the device, so that it can be captured in a CUDA graph.
        """


def unpacked(tensors: Mapping[str, Any]) -> ExpertWeights:
    """The reverse of `ExpertWeights.tensors`. Nothing is checked."""

    def projection(prefix: str) -> Projection:
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        return Projection(**own)

    return ExpertWeights(projection("gate_up_"), projection("down_"))
