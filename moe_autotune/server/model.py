"""A model's routed experts, before any sharding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from moe_autotune.core.formats import Precision
from moe_autotune.core.problem import Activation
from moe_autotune.server.body import Body
from moe_autotune.server.checkpoint import Checkpoint


class Router(Enum):
    """How scores become experts and their weights."""

    SOFTMAX = auto()  # with the chosen weights scaled to sum to one
    SIGMOID = auto()
    GROUPED_SIGMOID = auto()  # DeepSeek-V3's: a bias, and a choice of groups first
    LLAMA4 = auto()
    OTHER = auto()


@dataclass(frozen=True, kw_only=True)
class Model:
    """What planning needs of a model. `readers.models.model` makes one from a preset, a file or a hub id."""

    name: str
    num_experts: int
    top_k: int
    hidden_size: int  # the experts' input, which a latent MoE makes narrower than the model
    intermediate_size: int
    num_moe_layers: int = 1
    precision: Precision = Precision.BF16
    per_channel: bool = False
    activation: Activation = field(default_factory=Activation)
    has_bias: bool = False
    architecture: str = ""  # the class that an engine builds
    family: str = ""  # the language model's `model_type`
    router: Router = Router.SOFTMAX
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    num_shared_experts: int = 0  # only those of a routed expert's shape
    max_model_len: int | None = None
    checkpoint_bytes: int | None = None  # known when the weights lie beside the config
    body: Body = field(default_factory=Body, compare=False, repr=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)  # the key or flag behind each field
    is_preset: bool = False
    notes: tuple[str, ...] = ()  # what had to be assumed

    @property
    def expert_bytes_per_weight(self) -> float:
        return self.checkpoint.bytes_per_weight(self.precision)

    @property
    def dtype_bytes(self) -> int:
        """Of hidden states, and of the weights that are not quantized."""
        return 4 if self.precision is Precision.FP32 else 2
