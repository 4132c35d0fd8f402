"""A layer's dense MLP, its shared experts, and what stands around its routed ones."""

from moe_autotune.readers.models.body.keys import Keys
from moe_autotune.server.body import Matrix, Split
from moe_autotune.server.model import Model

SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
SHARED_WIDTH_KEYS = (
    *("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("shared_experts_intermediate_size", "share_expert_dim"),
)
_DENSE_WIDTH_KEYS = (
    *("intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size"),
    *("first_dense_intermediate_size", "mlp_only_intermediate_size"),
)


def dense_mlp(keys: Keys, model: Model) -> tuple[Matrix, ...]:
    width = keys.size(*_DENSE_WIDTH_KEYS) or keys.required("intermediate_size", "ffn_hidden_size", "hidden_dim")
    return _mlp(keys, model, width, is_shared_expert=False)


def shared_experts(keys: Keys, model: Model) -> tuple[Matrix, ...]:
    count = keys.size(*SHARED_COUNT_KEYS) or int(keys.quirks.has_shared_expert)
    width = keys.size(*SHARED_WIDTH_KEYS) or count * model.intermediate_size
    return _mlp(keys, model, width, is_shared_expert=True) if width else ()


def around_experts(keys: Keys, model: Model) -> tuple[Matrix, ...]:
    """The router, and a latent MoE's projections down to the experts' width and back."""
    hidden = keys.hidden_size
    router = Matrix("gate", model.num_experts + keys.size("zero_expert_num"), hidden, Split.COPIED, may_quantize=False)
    if model.hidden_size == hidden:
        return (router,)
    down = Matrix("fc1_latent_proj", model.hidden_size, hidden, Split.COPIED, may_quantize=False)
    return router, down, Matrix("fc2_latent_proj", hidden, model.hidden_size, Split.COPIED, may_quantize=False)


def _mlp(keys: Keys, model: Model, width: int, *, is_shared_expert: bool) -> tuple[Matrix, ...]:
    hidden = keys.hidden_size
    names = ("gate_proj", "up_proj") if model.activation.gated else ("up_proj",)
    first = [Matrix(name, width, hidden, Split.OUTPUTS, is_shared_expert=is_shared_expert) for name in names]
    return (*first, Matrix("down_proj", hidden, width, Split.INPUTS, is_shared_expert=is_shared_expert))
