"""What planning needs of a serving engine's settings, whichever the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, TypeVar

from moe_autotune.core.device import Device
from moe_autotune.server.allocator import Allocator, AllocatorOptions
from moe_autotune.server.body import Body
from moe_autotune.server.change import Change
from moe_autotune.server.model import Model
from moe_autotune.server.pieces import Bound
from moe_autotune.server.release import NEWEST, Release

PLUGIN_BACKEND = "flashinfer_cutlass"  # whose calls our vLLM plugin takes over
NODE_GPUS = 8

_WITHOUT_DRAFT_MODEL = ("ngram", "ngram_gpu", "suffix")
_WITH_WHOLE_DRAFT_MODEL = (None, "draft_model", "standalone")  # with no method named, only the draft's config tells


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How an engine divides one MoE layer among ranks."""

    ep_size: int
    tp_size: int
    redundant_experts: int = 0
    fused_shared_experts: int = 0  # on every EP rank; each also takes a top-k slot
    hidden_size: int | None = None  # where the way that tokens travel pads it
    only_local_tokens: bool = False  # as in `Problem`


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The most tokens that reach one kernel call."""

    serving: int  # an upper bound
    profile_run: int  # in the engine's dummy batches at start-up; never below `serving`
    batch_limit: int  # the scheduler's limit, given or by default
    explanation: str
    per_expert: bool = False  # every local expert gets this many rows, padding included


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The scheduler's limits on one attention rank, given or by default."""

    batch_tokens: int
    seqs: int
    length: int | None


@dataclass(frozen=True, kw_only=True)
class Deployment(ABC):
    """The settings that engines share, under vLLM's names. None stands for the engine's default."""

    release: Release = NEWEST
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    max_model_len: int | None = None
    fits_model_len: bool = False  # whether the engine shortens the context to fit its cache
    allows_long_context: bool = False  # beyond the config's
    num_redundant_experts: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    mamba_ssm_cache_dtype: str = "auto"
    cpu_offload_gb: float = 0.0
    enforce_eager: bool = False
    language_model_only: bool = False
    mm_encoder_tp_mode: str = "weights"
    num_speculative_tokens: int = 0
    speculative_method: str | None = None
    speculative_model: str | None = None
    moe_backend: str = "auto"
    enable_lora: bool = False
    enable_deterministic_inference: bool = False  # SGLang's name: a token's result does not depend on its batch
    enable_flashinfer_autotune: bool = True
    expandable_segments: bool = False
    allocator_options: AllocatorOptions = field(default_factory=AllocatorOptions)
    workspace_bound: Bound | None = None  # MOE_AUTOTUNE_WORKSPACE

    engine: ClassVar[str]  # its name in `engines.catalog`
    splits_vocabulary_evenly: ClassVar[bool]  # or else pads it until it divides
    fills_last_stages: ClassVar[bool] = False  # whether leftover layers go to the last pipeline stage too
    deterministic_switch: ClassVar[str]  # the flag or variable that gives `enable_deterministic_inference`
    draft_kernel_setting: ClassVar[str]  # what gives a draft model a kernel of its own
    unfusing: ClassVar[Change | None] = None  # keeps the shared expert out of the layer; None if it is never in it

    def changed(self, change: Change) -> Self:
        return replace(self, **change.settings)

    @property
    def plugin_backend(self) -> str | None:
        """The backend that our plugin runs in pieces, if it is on."""
        return None

    @property
    @abstractmethod
    def exchange(self) -> str | None:
        """How tokens reach other ranks' experts, as `pieces.Setting` takes it."""

    @abstractmethod
    def graph_tokens(self, model: Model, device: Device | None, *, is_decode: bool) -> int:
        """The most tokens that reach the layer inside a CUDA graph, by default. Larger steps run eagerly."""

    @property
    def has_lora(self) -> bool:
        return self.enable_lora

    @property
    def allocator(self) -> Allocator:
        options = self.allocator_options
        return Allocator(self.expandable_segments and options.is_native, options.max_split_bytes)

    @property
    def bars_expandable_segments(self) -> bool:
        """Whether another setting rules them out."""
        return False

    @property
    def senders(self) -> int:
        """How many EP ranks quantize tokens of their own and send them to each other. 1 where none do."""
        return 1

    @property
    def dense_tp_size(self) -> int:
        """How many ways weights other than the routed experts are split."""
        return self.tensor_parallel_size

    @property
    def mlp_tp_size(self) -> int:
        """The same for dense MLPs."""
        return self.dense_tp_size

    @property
    def seqs_ranks(self) -> int:
        """Among how many attention ranks `max_num_seqs` is divided."""
        return 1

    @property
    def has_graphs(self) -> bool:
        return not self.enforce_eager

    @property
    def seqs_need_blocks(self) -> bool:
        """Whether the engine refuses to start without a block of state for each of its sequences."""
        return False

    @property
    def tunes_after_cache(self) -> bool:
        """Whether the engine's own tuner runs in what the KV cache has left of the utilisation's share."""
        return False

    @property
    def has_draft(self) -> bool:
        """Whether speculation runs layers of its own."""
        speculates = self.num_speculative_tokens or self.speculative_method
        return bool(speculates) and self.speculative_method not in _WITHOUT_DRAFT_MODEL

    @property
    def loads_draft_layers(self) -> bool:
        """Whether those are the checkpoint's own, for multi-token prediction."""
        return self.has_draft and self.speculative_model is None

    @property
    def may_load_whole_draft_model(self) -> bool:
        """As opposed to a head of a layer or two, which the overhead's range allows for."""
        return self.speculative_model is not None and self.speculative_method in _WITH_WHOLE_DRAFT_MODEL

    @property
    def obstacle_to_timing(self) -> str | None:
        """Why the engine builds a layer that we cannot time, as sentences."""
        return None

    def may_share_contexts(self, body: Body) -> bool:
        """Whether decode context parallelism is off, and could safely be advised."""
        return False

    def repairs(self) -> list[Change]:
        """Changes of the engine's own settings that may lift a refusal."""
        return []

    def kernel_switches(self) -> dict[str, Change]:
        """The kernels that the engine may offer only after some change, and that change."""
        return {}

    @property
    @abstractmethod
    def num_gpus(self) -> int: ...

    @property
    @abstractmethod
    def num_caches(self) -> int:
        """How many groups of GPUs have requests, and so a KV cache, of their own."""

    @property
    @abstractmethod
    def shared_expert_tp_size(self) -> int: ...

    @property
    @abstractmethod
    def has_all2all_buffers(self) -> bool: ...

    @abstractmethod
    def memory_share(self, model: Model, device: Device) -> float:
        """The engine's own measure of how much of the GPU it takes, given or by default."""

    @abstractmethod
    def layout(self, model: Model, device: Device | None) -> Layout:
        """The engine's split, or a `LayoutError` where the engine would refuse to start."""

    @abstractmethod
    def limits(self, model: Model, device: Device | None) -> Limits:
        """The device matters only to the engine's defaults."""

    @abstractmethod
    def tokens(self, model: Model, device: Device | None) -> Tokens:
        """The device matters only to the engine's defaults."""

    @abstractmethod
    def limited_to(self, batch_limit: int) -> Change:
        """To another batch limit."""

    @abstractmethod
    def spread_over(self, num_gpus: int, model: Model) -> Iterator[Change]:
        """To each parallel layout of that many GPUs. Its flags give the layout in full, and undo the present one."""

    @abstractmethod
    def notes(self, model: Model, device: Device | None) -> list[str]:
        """What the layout assumes, and where the engine runs something other than what is planned."""


D = TypeVar("D", bound=Deployment)  # one engine's


def divisors(number: int) -> list[int]:
    """From the largest down."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]
