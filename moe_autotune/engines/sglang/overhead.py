"""What SGLang holds beside weights, MoE workspace and KV cache: a rough estimate, fitted to published logs."""

from moe_autotune.core.units import GIB
from moe_autotune.server.overhead import CONTEXT_BYTES, Guess, Overhead
from moe_autotune.server.rank import Rank

_PAIR_BYTES, _GROUP_BYTES = GIB // 2, 2 * GIB  # communication buffers, for two GPUs and for more
_ALL2ALL_BYTES = 3 * GIB // 2  # DeepEP's buffers and their like
_LEAST_GRAPH_BYTES, _MORE_GRAPH_BYTES = GIB // 4, 5 * GIB // 4
_MOST_GRAPH_SEQS = 512
_SPARSE_ENTRY_BYTES = 1152
_SPARSE_LONG_TOKENS = 256 * 1024
# The lowest, the expected and the highest.
_CONTEXT_FACTORS, _GRAPH_FACTORS = (0.5, 1, 1.5), (0, 1, 2)
_HIDDEN_COPIES = (3, 12, 24)  # of a batch's hidden states, alive at once
_LOGIT_COPIES = (2, 8, 10)  # of the float32 logits, while the sampler sorts them
_OTHER_BYTES = (0, 0, GIB)
_DRAFT_BYTES = (0, 0, 4 * GIB)  # for a draft model that is not described


def find_overheads(rank: Rank) -> list[Overhead]:
    return [_overhead(rank, guess) for guess in Guess]


def _overhead(rank: Rank, guess: Guess) -> Overhead:
    deployment, model, limits = rank.deployment, rank.model, rank.limits
    body, gpus = model.body, deployment.num_gpus
    context_bytes = CONTEXT_BYTES + (0 if gpus == 1 else _PAIR_BYTES if gpus == 2 else _GROUP_BYTES)
    context_bytes += _ALL2ALL_BYTES if deployment.has_all2all_buffers else 0

    resident_bytes = _OTHER_BYTES[guess]
    if deployment.has_graphs:
        graph_share = min(limits.seqs / _MOST_GRAPH_SEQS, 1)
        resident_bytes += int(_GRAPH_FACTORS[guess] * (_LEAST_GRAPH_BYTES + graph_share * _MORE_GRAPH_BYTES))
    if body.is_sparse and limits.length:  # a prefill gathers several whole contexts
        contexts = 5 if limits.length <= _SPARSE_LONG_TOKENS else 2
        resident_bytes += contexts * limits.length * _SPARSE_ENTRY_BYTES
    if deployment.has_draft and not (deployment.loads_draft_layers and body.draft_layers):
        resident_bytes += _DRAFT_BYTES[guess]

    hidden_bytes = limits.batch_tokens * (body.hidden_size or model.hidden_size) * model.dtype_bytes
    return Overhead(
        context_bytes=int(_CONTEXT_FACTORS[guess] * context_bytes),
        resident_bytes=resident_bytes,
        forward_bytes=_HIDDEN_COPIES[guess] * hidden_bytes,
        other_peak_bytes=_LOGIT_COPIES[guess] * limits.seqs * body.vocab_size * 4,
    )
