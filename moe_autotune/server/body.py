"""A model apart from its routed experts: the other weights, and what each layer keeps in the KV cache."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property


class Split(Enum):
    """How tensor parallelism divides a matrix."""

    OUTPUTS = auto()
    INPUTS = auto()
    COPIED = auto()


@dataclass(frozen=True)
class Storage:
    """How a quantized matrix is stored."""

    bytes_per_weight: float  # scales included
    has_fp8_blocks: bool = False


@dataclass(frozen=True)
class Matrix:
    """One weight matrix, before sharding."""

    name: str  # within its module, as checkpoints call it
    outputs: int
    inputs: int
    split: Split
    most_shards: int | None = None  # with more ranks than this, each shard has copies
    may_quantize: bool = True  # routers and the like stay in 16 bits, whatever the checkpoint lists
    storage: Storage | None = None  # None is the model's own dtype
    is_shared_expert: bool = False

    @property
    def is_mlp(self) -> bool:
        """A dense MLP's, or a shared expert's."""
        return self.name in ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class Attention:
    """What an attention layer caches for each token."""

    heads: int  # of keys and values; 1 for latent attention
    query_heads: int = field(default=1, compare=False)  # layers that differ only in these share their blocks
    head_values: int  # one head's key and value together, or the whole latent
    is_latent: bool = False
    has_top_k: bool = False  # whether an indexer picks the tokens that latent attention reads
    index_bytes: int = 0  # of an indexer's own key, whatever the cache's dtype
    index_pool: int = 1  # how many tokens share one such key
    compression: int = 0  # DeepSeek-V4's: beside its window, one entry for this many tokens; 1 for the window alone
    window: int | None = None
    chunk: int | None = None  # attention stays within chunks of this many tokens

    @property
    def is_packed(self) -> bool:
        """Whether it comes with caches of other sizes, which each engine packs together in its own way."""
        return self.is_latent and bool(self.window or self.index_pool > 1)


@dataclass(frozen=True, kw_only=True)
class State:
    """What a Mamba or linear-attention layer keeps for each sequence, whatever its length."""

    heads: int
    channels: int  # of the convolution
    group_channels: int = 0  # more of them, which belong to groups and are copied once TP exceeds `groups`
    groups: int = 1
    kernel_size: int
    recurrent_values: int
    is_float32: bool  # the recurrent part, unless a flag says otherwise
    scan_tokens: int = 0  # Mamba-2's prefill holds a state for each run of this many tokens


@dataclass(frozen=True, eq=False)
class ModelLayer:
    """Layers that are alike are one object, so that sums over a model can count them."""

    matrices: tuple[Matrix, ...]
    caches: tuple[Attention | State, ...]
    has_experts: bool
    has_wide_experts: bool = False  # whether the checkpoint leaves this layer's experts unquantized


@dataclass(frozen=True, kw_only=True)
class Body:
    """Read from a config. With a `gap`, the figure that it concerns is only a lower bound."""

    hidden_size: int = 0
    vocab_size: int = 0
    attention_heads: int = 0
    streams: int = 1  # of hidden states from layer to layer; hyper-connections have several
    layers: tuple[ModelLayer, ...] = ()
    draft_layers: tuple[ModelLayer, ...] = ()  # for multi-token prediction, loaded only under speculation
    embedding: Matrix | None = None
    head: Matrix | None = None  # None where it is the embedding
    rotary_values: int = 0
    tower_parameters: int = 0  # of vision and audio encoders
    vision_shape: tuple[int, int] | None = None  # that encoder's layers and hidden size, where the config gives both
    has_attention_sinks: bool = False
    weights_gap: str | None = "the config describes only the routed experts"  # why not all weights can be sized
    cache_gap: str | None = "the config does not describe attention"

    @cached_property
    def attentions(self) -> frozenset[Attention]:
        return frozenset(cache for cache in count_caches(self.layers) if isinstance(cache, Attention))

    @cached_property
    def states(self) -> frozenset[State]:
        return frozenset(cache for cache in count_caches(self.layers) if isinstance(cache, State))

    @property
    def is_latent(self) -> bool:
        return any(each.is_latent for each in self.attentions)

    @property
    def is_sparse(self) -> bool:
        return any(each.has_top_k for each in self.attentions)

    @property
    def dense_latents(self) -> list[Attention]:
        """Latent attention that reads the whole context."""
        return [each for each in self.attentions if each.is_latent and not each.has_top_k]


def count_caches(layers: Iterable[ModelLayer]) -> Counter[Attention | State]:
    caches: Counter[Attention | State] = Counter()
    for layer, times in Counter(layers).items():
        for cache in layer.caches:
            caches[cache] += times
    return caches
