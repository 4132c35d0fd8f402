"""What both engines refuse of a model's other layers: sizes that their ranks cannot divide, and too long a context."""

from moe_autotune.core.formats.fp8_block import FP8_BLOCK
from moe_autotune.core.units import round_up
from moe_autotune.server.body import Matrix, Split
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.kernel import Refusal
from moe_autotune.server.model import Model
from moe_autotune.server.weights import shards_of

_VOCAB_MULTIPLE = 64
_OTHER_TP = "Choose another tensor-parallel size."


def split_refusal(deployment: Deployment, model: Model) -> Refusal | None:
    """The first size that the ranks cannot divide."""
    body, ranks, stages = model.body, deployment.dense_tp_size, deployment.pipeline_parallel_size
    if body.attention_heads % ranks:
        return Refusal(f"{body.attention_heads} attention heads do not divide among {ranks} TP ranks.", _OTHER_TP)
    for attention in body.attentions:
        if attention.heads % ranks and ranks % attention.heads:
            return Refusal(
                f"{attention.heads} KV heads neither divide among {ranks} TP ranks nor copy evenly.", _OTHER_TP
            )
    for state in body.states:
        if state.heads % ranks:
            return Refusal(f"{state.heads} linear-attention heads do not divide among {ranks} TP ranks.", _OTHER_TP)
    if (vocab_size := round_up(body.vocab_size, _VOCAB_MULTIPLE)) % ranks and deployment.splits_vocabulary_evenly:
        return Refusal(f"The vocabulary, padded to {vocab_size:,}, does not divide among {ranks} TP ranks.", _OTHER_TP)
    if body.layers and stages > len(body.layers):
        return Refusal(f"{len(body.layers)} layers are too few for {stages} stages.", "Use fewer.")
    for layer in dict.fromkeys(body.layers):
        for matrix in layer.matrices:
            if fault := _matrix_fault(matrix, deployment):
                return Refusal(f"{fault}.", _OTHER_TP)
    return None


def _matrix_fault(matrix: Matrix, deployment: Deployment) -> str | None:
    shards = shards_of(matrix, deployment)
    is_mlp = matrix.name in ("up_proj", "down_proj")
    if shards == 1 or (matrix.is_shared_expert and deployment.unfusing):
        return None
    what = "The shared expert" if matrix.is_shared_expert else "A dense MLP" if is_mlp else f"Attention's {matrix.name}"
    width = matrix.outputs if matrix.split is Split.OUTPUTS else matrix.inputs
    if is_mlp and width % shards:
        return f"{what} is {width:,} wide, which does not divide among {shards} TP ranks"
    # An engine lets the first matrix of a pair cut a block, but never the second.
    has_blocks = matrix.storage and matrix.storage.has_fp8_blocks
    if has_blocks and matrix.split is Split.INPUTS and width // shards % FP8_BLOCK:
        return f"{what} has shards of {width // shards} on {shards} TP ranks, which cuts its FP8 blocks of {FP8_BLOCK}"
    return None


def length_refusal(deployment: Deployment, model: Model, flag: str, variable: str) -> Refusal | None:
    """`flag` sets the context's length, and `variable` allows one beyond the config's."""
    asked, most = deployment.max_model_len, model.max_model_len
    if not (asked and most) or asked <= most or deployment.allows_long_context:
        return None
    return Refusal(
        f"{flag} {asked} is beyond the {most:,} tokens of the model's config.",
        f"Lower it. {variable}=1 lets the server start, but a request beyond {most:,} tokens can then give NaN or a "
        "CUDA error.",
    )
