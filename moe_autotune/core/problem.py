"""The problem: one rank's share of one MoE layer, which is what a tactic is tuned for."""

import math
from dataclasses import dataclass, field
from numbers import Integral

from moe_autotune.core.errors import InputError, suggestion
from moe_autotune.core.formats import Precision, int4
from moe_autotune.core.formats.format import Format
from moe_autotune.core.records import RECORDED_IF_SET
from moe_autotune.core.units import ceil_div

MAX_EXPERTS = 2**16
MAX_WIDTH = 2**20


@dataclass(frozen=True)
class Activation:
    """What runs between the two GEMMs.

    `swiglu` is `gate * sigmoid(alpha * gate) * (up + beta)`, after clamping gate to at most `limit` and up to
    +-`limit`. `geglu` and `geglu_tanh` are `gelu(gate) * up`, and `relu2` is the ungated `relu(up) ** 2`.
    A model with any other activation can be planned, but no backend runs it.
    """

    name: str = "swiglu"
    gated: bool = True
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    def __post_init__(self) -> None:
        if self.known and self.gated == (self.name == "relu2"):
            raise InputError(f"Activation {self.name} needs gated={not self.gated}.")
        if not (math.isfinite(self.alpha) and math.isfinite(self.beta)):
            raise InputError(f"Activation alpha ({self.alpha}) and beta ({self.beta}) must be finite.")
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise InputError(f"Activation limit is {self.limit}; give a positive number, or none.")
        if self.name != "swiglu" and self.known and self.has_constants:
            raise InputError(f"Activation {self.name} takes no alpha, beta or limit; only swiglu does.")
        # 7 and 7.0 must give one cache key.
        object.__setattr__(self, "gated", bool(self.gated))
        for name in ("alpha", "beta", "limit"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))

    @property
    def known(self) -> bool:
        return self.name in ("swiglu", "geglu", "geglu_tanh", "relu2")

    @property
    def has_constants(self) -> bool:
        return (self.alpha, self.beta, self.limit) != (1.0, 0.0, None)

    def __str__(self) -> str:
        constants = f"(alpha {self.alpha:g}, beta {self.beta:g}, limit {self.limit})" if self.has_constants else ""
        return self.name + constants


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One rank's share of a MoE layer's routed experts.

    The rank itself is no part of it: ranks that hold equally many experts share a problem, and so a cache.
    """

    num_experts: int  # over all EP ranks, redundant experts included
    top_k: int
    hidden_size: int
    intermediate_size: int  # after the TP split, before any padding
    precision: Precision = Precision.BF16
    activation: Activation = Activation()
    has_bias: bool = False
    per_channel: bool = False  # FP8 with a scale per output channel and per token, not per tensor
    ep_size: int = 1
    tp_size: int = 1
    num_local_experts: int = 0  # 0 takes the largest rank's count
    deterministic: bool = False  # only tactics whose output is the same, bit for bit, on every run
    # How many int4 weights share a scale: 0 is the format's own 32, and -1 a whole row.
    int4_group_size: int = field(default=0, metadata=RECORDED_IF_SET)
    # Whether a call holds only the tokens that have an expert on this rank, as DeepEP's high-throughput mode sends.
    only_local_tokens: bool = field(default=False, metadata=RECORDED_IF_SET)

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "precision", Precision(self.precision))
        except ValueError:
            word = str(self.precision)
            raise InputError(f"Unknown precision {word!r}. {suggestion(word, Precision)}") from None
        if isinstance(name := self.activation, str):
            object.__setattr__(self, "activation", Activation(name, gated=name != "relu2"))
        if not isinstance(self.activation, Activation):
            raise InputError(f"activation is {self.activation!r:.60}; it must be an Activation, or its name.")
        # 1 and True must give one cache key.
        for switch in ("has_bias", "per_channel", "deterministic", "only_local_tokens"):
            object.__setattr__(self, switch, bool(getattr(self, switch)))
        self._require("num_experts", MAX_EXPERTS)
        self._require("top_k", self.num_experts)
        self._require("hidden_size", MAX_WIDTH)
        self._require("intermediate_size", MAX_WIDTH)
        self._require("ep_size", self.num_experts)
        self._require("tp_size", MAX_WIDTH)
        if self.num_local_experts == 0:
            object.__setattr__(self, "num_local_experts", ceil_div(self.num_experts, self.ep_size))
        self._require("num_local_experts", MAX_EXPERTS)
        if not self.ep_ranks:
            raise InputError(
                f"num_local_experts is {self.num_local_experts}, but no rank holds that many when "
                f"{self.num_experts} experts are split {self.ep_size} ways. Leave it out to take the largest share."
            )
        if self.per_channel and self.precision is not Precision.FP8:
            raise InputError(f"Per-channel scales need precision fp8, not {self.precision}.")
        if self.int4_group_size:
            self._settle_int4_group_size()

    def _settle_int4_group_size(self) -> None:
        if self.precision is not Precision.INT4:
            raise InputError(f"int4_group_size needs precision int4, not {self.precision}.")
        if self.int4_group_size != int4.WHOLE_ROW:
            self._require("int4_group_size", MAX_WIDTH)
        is_default = self.int4_group_size == int4.FORMAT.scale_group  # 32 and 0 must give one cache key
        object.__setattr__(self, "int4_group_size", 0 if is_default else int(self.int4_group_size))

    def _require(self, name: str, most: int) -> None:
        value = getattr(self, name)
        is_whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not (is_whole and 1 <= int(value) <= most):
            raise InputError(f"{name} is {value!r}; it must be a whole number from 1 to {most:,}.")
        # NumPy's integers overflow, and JSON cannot hold them.
        object.__setattr__(self, name, int(value))

    @property
    def format(self) -> Format:
        return int4.with_group_size(self.int4_group_size) if self.int4_group_size else self.precision.facts

    @property
    def gated(self) -> bool:
        return self.activation.gated

    @property
    def up_size(self) -> int:
        """Output columns of the first GEMM."""
        return self.intermediate_size * (2 if self.gated else 1)

    @property
    def hidden_precision(self) -> Precision:
        """The type of hidden states, biases and the output: bf16 wherever the weights are quantized."""
        return Precision.BF16 if self.precision.quantized else self.precision

    @property
    def hidden_item_bytes(self) -> int:
        return self.hidden_precision.facts.weight_bits // 8

    @property
    def expert_parameters(self) -> int:
        return (self.up_size + self.intermediate_size) * self.hidden_size

    @property
    def expert_bytes(self) -> int:
        """One expert's weights and scales."""
        return math.ceil(self.expert_parameters * self.format.bytes_per_weight)

    @property
    def weight_bytes(self) -> int:
        """One layer's expert weights and scales on this rank."""
        return self.num_local_experts * self.expert_bytes

    @property
    def ep_ranks(self) -> range:
        """The EP ranks that have this problem. As in vLLM, leftover experts go to the lowest ranks."""
        share, leftover = divmod(self.num_experts, self.ep_size)
        return {share + 1: range(leftover), share: range(leftover, self.ep_size)}.get(self.num_local_experts, range(0))

    def first_expert(self, ep_rank: int) -> int:
        """The global id of that rank's first local expert."""
        ranks = self.ep_ranks
        if ep_rank not in ranks:
            raise InputError(
                f"ep_rank is {ep_rank!r}, but the ranks that hold {self.num_local_experts} of {self.num_experts} "
                f"experts at ep_size {self.ep_size} are {ranks[0]} to {ranks[-1]}."
            )
        share, leftover = divmod(self.num_experts, self.ep_size)
        return ep_rank * share + min(ep_rank, leftover)

    def __str__(self) -> str:
        local = f" ({self.num_local_experts} local, EP{self.ep_size})" if self.ep_size > 1 else ""
        split = f" (TP{self.tp_size})" if self.tp_size > 1 else ""
        options = {"per-channel scales": self.per_channel, "biases": self.has_bias, "deterministic": self.deterministic}
        options[f"group size {self.int4_group_size}"] = bool(self.int4_group_size)
        options["only local tokens"] = self.only_local_tokens
        return (
            f"{self.num_experts} experts{local}, top {self.top_k}, hidden {self.hidden_size}, "
            f"intermediate {self.intermediate_size}{split}, {self.precision}, {self.activation}"
        ) + "".join(f", {name}" for name, on in options.items() if on)
