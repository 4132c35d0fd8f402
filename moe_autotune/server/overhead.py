"""What a server holds beside weights, MoE workspace and KV cache. Not all of it can be known, so it has a range.

`find_overhead` is a rough estimate, for an engine that has none of its own. It was fitted to published start-up logs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from moe_autotune.core.units import GIB
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.rank import Rank

CONTEXT_BYTES = GIB  # CUDA's context, loaded kernels and cuBLAS
_PAIR_BYTES, _GROUP_BYTES = GIB // 2, 2 * GIB  # communication buffers, for two GPUs and for more
_ALL2ALL_BYTES = 3 * GIB // 2  # DeepEP's buffers and their like
_LEAST_GRAPH_BYTES, _MORE_GRAPH_BYTES = GIB // 4, 5 * GIB // 4
_MOST_GRAPH_SEQS = 512
_HIDDEN_COPIES = 12  # of a batch's hidden states, alive at once
_LOGIT_COPIES = 8  # of the float32 logits, while the sampler sorts them
_SPARSE_ENTRY_BYTES = 1152
_SPARSE_LONG_TOKENS = 256 * 1024


class Guess(NamedTuple):
    """One end of the range, or its middle. The factors are on the expected size of each part."""

    place: int  # in a triple of the lowest, the expected and the highest
    resident: float
    graphs: float
    forward: float
    sampler: float
    more_bytes: int = 0
    draft_bytes: int = 0  # for a draft model that is not described


LOW = Guess(0, resident=0.5, graphs=0, forward=0.25, sampler=0.25)
EXPECTED = Guess(1, resident=1, graphs=1, forward=1, sampler=1)
HIGH = Guess(2, resident=1.5, graphs=2, forward=2, sampler=1.25, more_bytes=GIB, draft_bytes=4 * GIB)


@dataclass(frozen=True, kw_only=True)
class Overhead:
    """Per GPU."""

    context_bytes: int  # outside PyTorch's allocator, and there before the weights load
    unseen_bytes: int = 0  # the rest of what is only guessed, where an engine works out what torch holds
    resident_bytes: int  # buffers, and CUDA graphs
    workspace_bytes: int = 0  # the least that the engine keeps in the workspace that the MoE kernel shares
    num_workspaces: int = 1  # overlapping batches have one each
    kept_call_share: float = 0  # of what a MoE call allocates, how much stays reserved after it
    forward_bytes: int  # held during a forward pass, beside the MoE call
    step_bytes: int = 0  # the same in a real step, with what that has freed in segments too small for the call
    logit_bytes: int = 0  # allocated after the last layer
    other_peak_bytes: int  # the most that is held at any other time, as while sampling
    profiled_bytes: int = 0  # as much of that as the engine's profile run reaches


def may_be_older(deployment: Deployment) -> bool:
    """Commands for old releases set the utilisation. If nothing names its release, such a one may be run on any."""
    return bool(deployment.gpu_memory_utilization) and deployment.release.source in ("installed", "assumed")


def _sparse_buffer_bytes(length: int) -> int:
    """Sparse attention gathers several whole contexts for a prefill, in a buffer that vLLM reserves at the start."""
    contexts = 5 if length <= _SPARSE_LONG_TOKENS else 2
    return contexts * length * _SPARSE_ENTRY_BYTES


def find_overhead(rank: Rank, guess: Guess) -> Overhead:
    deployment, model, limits = rank.deployment, rank.model, rank.limits
    body, gpus = model.body, deployment.num_gpus
    context_bytes = CONTEXT_BYTES + (0 if gpus == 1 else _PAIR_BYTES if gpus == 2 else _GROUP_BYTES)
    context_bytes += _ALL2ALL_BYTES if deployment.has_all2all_buffers else 0

    graph_share = min(limits.seqs / _MOST_GRAPH_SEQS, 1)
    graph_bytes = _LEAST_GRAPH_BYTES + graph_share * _MORE_GRAPH_BYTES if deployment.has_graphs else 0
    sparse_bytes = _sparse_buffer_bytes(limits.length or 0) if any(each.has_top_k for each in body.attentions) else 0
    is_draft_known = not deployment.has_draft or (deployment.loads_draft_layers and body.draft_layers)
    draft_bytes = 0 if is_draft_known else guess.draft_bytes

    hidden_bytes = limits.batch_tokens * (body.hidden_size or model.hidden_size) * model.dtype_bytes
    logit_bytes = limits.seqs * body.vocab_size * 4
    return Overhead(
        context_bytes=int(guess.resident * context_bytes),
        resident_bytes=int(guess.graphs * graph_bytes) + sparse_bytes + guess.more_bytes + draft_bytes,
        forward_bytes=int(guess.forward * _HIDDEN_COPIES * hidden_bytes),
        other_peak_bytes=int(guess.sampler * _LOGIT_COPIES * logit_bytes),
    )
