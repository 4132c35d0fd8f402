"""What planning needs of a serving engine's settings, whichever the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

from moe_autotune.device import Device
from moe_autotune.planning.allocator import Allocator, AllocatorOptions
from moe_autotune.planning.model import Model

PLUGIN_BACKEND = "flashinfer_cutlass"  # whose calls our vLLM plugin takes over
MOST_ADVISED_RANKS = 64


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How an engine divides one MoE layer among ranks."""

    ep_size: int
    tp_size: int
    redundant_experts: int = 0
    fused_shared_experts: int = 0  # on every EP rank; each also takes a top-k slot


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The most tokens that reach one kernel call."""

    serving: int  # an upper bound
    profile_run: int  # in the engine's dummy batches at start-up; never below `serving`
    batch_limit: int  # the scheduler's limit, given or by default
    explanation: str
    per_expert: bool = False  # every local expert gets this many rows, padding included


@dataclass(frozen=True, kw_only=True)
class Deployment(ABC):
    """The settings that engines share, under vLLM's names. None stands for the engine's default."""

    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    max_model_len: int | None = None
    num_redundant_experts: int | None = None
    gpu_memory_utilization: float | None = None
    moe_backend: str = "auto"
    enable_flashinfer_autotune: bool = True
    expandable_segments: bool = False
    allocator_options: AllocatorOptions = field(default_factory=AllocatorOptions)

    engine: ClassVar[str]  # its name in `planning.engines`
    backend_flag: ClassVar[str]

    @property
    def backend(self) -> str | None:
        """Our name for the kernels that the engine is told to run, if we model them."""
        return {"flashinfer_cutlass": "flashinfer_cutlass", "triton": f"{self.engine}_triton"}.get(self.moe_backend)

    @property
    def plugin_backend(self) -> str | None:
        """The backend that our plugin runs in pieces, if it is on."""
        return None

    @property
    def allocator(self) -> Allocator:
        options = self.allocator_options
        return Allocator(self.expandable_segments and options.is_native, options.max_split_bytes)

    @property
    def bars_expandable_segments(self) -> bool:
        """Whether another setting rules them out."""
        return False

    @property
    def allocator_refusal(self) -> str | None:
        """Why the engine would not start with its allocator's options."""
        return None

    @property
    def senders(self) -> int:
        """How many EP ranks quantize tokens of their own and send them to each other. 1 where none do."""
        return 1

    @property
    def dense_tp_size(self) -> int:
        """How many ways weights other than the routed experts are split."""
        return self.tensor_parallel_size

    @abstractmethod
    def layout(self, model: Model, device: Device | None) -> Layout:
        """The engine's split, or a `LayoutError` where the engine would refuse to start."""

    @abstractmethod
    def tokens(self, model: Model, device: Device | None) -> Tokens:
        """The token counts. The device matters only to the engine's defaults."""

    @abstractmethod
    def limited_to(self, batch_limit: int) -> tuple[Self, str]:
        """This deployment with another batch limit, and the flags that make the change."""

    @abstractmethod
    def widened(self) -> Iterator[tuple[Self, str]]:
        """This deployment on ever more GPUs, and the flags that make each change."""

    @abstractmethod
    def notes(self, model: Model, device: Device | None) -> list[str]:
        """What the layout assumes, and where the engine runs something other than what is planned."""
