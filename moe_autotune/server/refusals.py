"""What both engines refuse of a model's other layers: sizes that their ranks cannot divide, and too long a context."""

from collections.abc import Iterator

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
    """The first size that tensor parallelism cannot divide."""
    return next(_split_refusals(deployment, model), None)


def _split_refusals(deployment: Deployment, model: Model) -> Iterator[Refusal]:
    body, ranks = model.body, deployment.dense_tp_size
    if body.attention_heads % ranks:
        yield Refusal(f"{body.attention_heads} attention heads do not divide among {ranks} TP ranks.", _OTHER_TP)
    for attention in body.attentions:
        if attention.heads % ranks and ranks % attention.heads:
            yield Refusal(
                f"{attention.heads} KV heads neither divide among {ranks} TP ranks nor copy evenly.", _OTHER_TP
            )
    for state in body.states:
        if state.heads % ranks:
            yield Refusal(f"{state.heads} linear-attention heads do not divide among {ranks} TP ranks.", _OTHER_TP)
    if (vocab_size := round_up(body.vocab_size, _VOCAB_MULTIPLE)) % ranks and deployment.splits_vocabulary_evenly:
        yield Refusal(f"The vocabulary, padded to {vocab_size:,}, does not divide among {ranks} TP ranks.", _OTHER_TP)
    if body.layers and deployment.pipeline_parallel_size > len(body.layers):
        yield Refusal(
            f"{len(body.layers)} layers are too few for {deployment.pipeline_parallel_size} stages.", "Use fewer."
        )
    for layer in dict.fromkeys(body.layers):
        for matrix in layer.matrices:
            if fault := _matrix_fault(matrix, shards_of(matrix, deployment), deployment):
                yield Refusal(f"{fault}.", _OTHER_TP)


def _matrix_fault(matrix: Matrix, shards: int, deployment: Deployment) -> str | None:
    is_mlp = matrix.name in ("up_proj", "down_proj")
    if shards == 1 or (matrix.is_shared_expert and deployment.unfusing):
        return None
    what = "The shared expert" if matrix.is_shared_expert else "A dense MLP" if is_mlp else f"Attention's {matrix.name}"
    width = matrix.outputs if matrix.split is Split.OUTPUTS else matrix.inputs
    if is_mlp and width % shards:
        return f"{what} is {width:,} wide, which does not divide among {shards} TP ranks"
    # An engine lets the first matrix of a pair cut a block, but never the second.
    if (
        matrix.storage
        and matrix.storage.has_fp8_blocks
        and matrix.split is Split.INPUTS
        and width // shards % FP8_BLOCK
    ):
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
