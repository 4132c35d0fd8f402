"""The tensors that one step of vLLM holds for a while, other than the MoE call's own.

Each term was read from a trace of torch's allocator in a real start: see `tests/rehearsal/allocations.py`.
"""

from collections.abc import Iterable
from functools import cached_property

from moe_autotune.core.device import Family
from moe_autotune.core.units import GIB, MIB, ceil_div, round_up
from moe_autotune.engines.vllm.deployment import VllmRank
from moe_autotune.server.body import Attention, Matrix, ModelLayer, Split, State
from moe_autotune.server.weights import shards_of

PADDED_HEADS = 64  # FlashMLA's sparse kernels take a multiple of this many
MOST_CONTEXT_TOKENS = 64 * 1024  # that latent attention reads back at a time
_SAMPLER_COPIES = 3.5  # of the float32 logits: the 16-bit ones, their copy, and two for top-k and top-p
_LOGPROB_TOKENS = 1024  # prompts' logprobs are worked out for this many at a time
_VERIFIED_BYTES = GIB
_INDEXER_PREFILL_BYTES, _BLACKWELL_INDEXER_DECODE_BYTES = 512 * MIB, 2 * GIB  # budgets for its float32 scores
_SHARDED_QUERY_COPIES, _WHOLE_QUERY_COPIES = 6, 2  # under TP, sparse attention trades heads for tokens and back
_DRAFT_COPIES = 4  # of the hidden states: the model's, the embedding, and each of them normalised


class Step:
    """On one rank, whose layers see that many tokens."""

    def __init__(self, rank: VllmRank, tokens: int) -> None:
        self.rank, self.tokens = rank, tokens
        self.deployment, self.model = rank.deployment, rank.model
        self._layers = set(rank.stage.layers)
        self._hidden_bytes = self._bytes(rank.model.body.hidden_size or rank.model.hidden_size)
        # The residual and a layer's input. Ranks sum their parts into one more.
        copies = 1 + rank.model.body.streams + (rank.deployment.num_gpus > 1)
        self._stream_bytes = (copies + _DRAFT_COPIES * rank.deployment.has_draft) * self._hidden_bytes
        self._vocab_size = rank.model.body.vocab_size if rank.stage.is_last else 0

    def _bytes(self, width: int) -> int:
        """Of a tensor with a row for each token."""
        return self.tokens * width * self.model.dtype_bytes

    @property
    def beside_experts_bytes(self) -> int:
        """A shared expert adds its output, and the sum of both."""
        has_shared = any(matrix.is_shared_expert for layer in self._layers for matrix in layer.matrices)
        return self._stream_bytes + 2 * has_shared * self._hidden_bytes

    @cached_property
    def layer_bytes(self) -> int:
        """The most that attention, a recurrent layer or a dense MLP allocates."""
        sizes = (size for layer in self._layers for size in (self._mixer_bytes(layer), self._mlp_bytes(layer)))
        return max(sizes, default=0)

    @property
    def reserved_bytes(self) -> int:
        """What it takes from the allocator beside the MoE call, which cannot reuse such small segments."""
        # Smaller tensors split a freed segment, so Mamba-2 needs a third beside its two large ones.
        scan_bytes = max((self._scan_bytes(state) for state in self.model.body.states), default=0)
        reserved_bytes = self.beside_experts_bytes + self.layer_bytes + scan_bytes // 2
        batch_tokens = self.rank.limits.batch_tokens
        if self.tokens == batch_tokens:
            return reserved_bytes
        # Nor does a share of a batch free segments for an indexer's scores, or for gathering and ordering the whole.
        indexer_bytes = max(map(self._indexer_bytes, self.model.body.attentions), default=0)
        return reserved_bytes + indexer_bytes + 2 * self._hidden_bytes * batch_tokens // self.tokens

    @property
    def layer_peak_bytes(self) -> int:
        return self._stream_bytes + self.layer_bytes

    @property
    def profile_peak_bytes(self) -> int:
        """The profile run skips attention, and claims what its longest contexts would take instead."""
        claims = (self._claimed_bytes(layer) for layer in self._layers)
        return self._stream_bytes + max(claims, default=0)

    @property
    def context_peak_bytes(self) -> int:
        """A short prompt on a long context, for which dense latent attention expands keys and values, and joins keys.

        Hopper's kernels take such a prompt as a decode step, which expands nothing.
        """
        if not self.model.body.dense_latents or self.rank.device.family is Family.HOPPER:
            return 0
        layers = (layer for layer in self._layers if self._expanded_width(layer))
        names = ("kv_b_proj", "q_b_proj", "q_proj")  # joined keys are as wide as queries
        widths = (self._width((each for each in layer.matrices if each.name in names), 1) for layer in layers)
        return context_tokens(self.rank) * max(widths, default=0) * self.model.dtype_bytes

    @property
    def logit_bytes(self) -> int:
        """In float32, for every sequence."""
        return 4 * self.rank.limits.seqs * self._vocab_size

    @property
    def sampler_bytes(self) -> int:
        return int(_SAMPLER_COPIES * self.logit_bytes) + self._hidden_bytes

    @property
    def logprob_bytes(self) -> int:
        """For a piece of a prompt, or to verify every sequence's draft, a float32 piece at a time."""
        drafts = self.deployment.num_speculative_tokens
        drafted = min(self.rank.limits.seqs * (1 + drafts), self.tokens) if drafts else 0
        row_bytes = self._vocab_size * self.model.dtype_bytes
        verified_bytes = drafted * row_bytes
        verified_bytes += min(2 * verified_bytes, _VERIFIED_BYTES)
        piece_bytes = max(min(self.tokens, _LOGPROB_TOKENS), drafted) * row_bytes
        if (ranks := self.deployment.dense_tp_size) > 1:  # each rank's share is gathered, and then copied into order
            piece_bytes = 2 * piece_bytes + piece_bytes // ranks
        return max(piece_bytes, verified_bytes)

    @property
    def logprob_peak_bytes(self) -> int:
        return self.logprob_bytes + self._hidden_bytes

    def _width(self, matrices: Iterable[Matrix], output_copies: int) -> int:
        """Of the tensors between the first of these matrices and the one that leads back to the hidden size."""
        width = 0
        for matrix in matrices:
            whole = matrix.inputs if matrix.split is Split.INPUTS else output_copies * matrix.outputs
            width += whole // shards_of(matrix, self.deployment)
        return width

    def _mlp_bytes(self, layer: ModelLayer) -> int:
        return self._bytes(self._width((each for each in layer.matrices if each.is_mlp), output_copies=1))

    def _projection_bytes(self, layer: ModelLayer, copies: int) -> int:
        return self._bytes(self._width((each for each in layer.matrices if not each.is_mlp), copies))

    def _expanded_width(self, layer: ModelLayer) -> int:
        """Of the keys and values that latent attention makes of one latent."""
        return self._width((each for each in layer.matrices if each.name == "kv_b_proj"), output_copies=1)

    def _absorbed_bytes(self, layer: ModelLayer) -> int:
        """Of latent attention's projections, without that one."""
        return self._projection_bytes(layer, copies=1) - self._bytes(self._expanded_width(layer))

    def _mixer_bytes(self, layer: ModelLayer) -> int:
        """Most projections are copied once: by a norm, the rotary embedding or a convolution."""
        cache = next(iter(layer.caches), None)
        if isinstance(cache, Attention) and cache.has_top_k:
            return self._absorbed_bytes(layer) + self._sparse_bytes(cache)
        if not isinstance(cache, State):
            return self._projection_bytes(layer, copies=2)
        is_interleaved = self.model.family == "qwen3_next"  # by head, so it is put in order first
        return self._projection_bytes(layer, copies=2 + is_interleaved) + self._scan_bytes(cache)

    def _claimed_bytes(self, layer: ModelLayer) -> int:
        cache = next(iter(layer.caches), None)
        if not isinstance(cache, Attention) or not cache.is_latent:
            return max(self._projection_bytes(layer, copies=2), self._mlp_bytes(layer))
        if cache.compression:
            return self._mixer_bytes(layer) + self._indexer_bytes(cache)
        projection_bytes = self._absorbed_bytes(layer)
        sparse_bytes = projection_bytes + self._query_bytes(cache) + self._indexer_bytes(cache)
        if has_own_sparse_attention(self.rank):
            return sparse_bytes
        context_bytes = context_tokens(self.rank) * self._expanded_width(layer) * self.model.dtype_bytes
        return max(projection_bytes + context_bytes, sparse_bytes * cache.has_top_k)

    def _query_bytes(self, cache: Attention, multiple: int = 1) -> int:
        """Of sparse attention's queries, which are as wide as the latent. So is its output."""
        heads = round_up(self.rank.query_heads(cache), multiple)
        return self._bytes(heads * cache.head_values)

    def _sparse_bytes(self, cache: Attention) -> int:
        if cache.compression:  # the padded queries and output take the place of the projections' own
            return 2 * (self._query_bytes(cache, PADDED_HEADS) - self._query_bytes(cache))
        is_sharded = self.deployment.dense_tp_size > 1 and has_own_sparse_attention(self.rank)
        return (_SHARDED_QUERY_COPIES if is_sharded else _WHOLE_QUERY_COPIES) * self._query_bytes(cache)

    def _indexer_bytes(self, cache: Attention) -> int:
        """Its scores: for a piece of a prompt, or for every sequence against the longest context."""
        if not cache.index_bytes:
            return 0
        deployment, limits = self.deployment, self.rank.limits
        keys = (limits.length or 0) // max(cache.compression, cache.index_pool)
        decode_bytes = 4 * limits.seqs * (1 + deployment.num_speculative_tokens) * keys
        if deployment.release.rules < (0, 34):  # it does not reserve them
            decode_bytes = 0
        elif self.rank.device.family is Family.BLACKWELL:
            decode_bytes = min(decode_bytes, _BLACKWELL_INDEXER_DECODE_BYTES)
        return max(_INDEXER_PREFILL_BYTES, decode_bytes)

    def _scan_bytes(self, state: State) -> int:
        """Mamba-2 holds two float32 states for each run of tokens, and each prompt begins a run."""
        if not state.scan_tokens:
            return 0
        seqs = self.rank.limits.seqs
        runs = seqs + ceil_div(self.tokens - seqs, state.scan_tokens)
        return 2 * runs * 4 * state.recurrent_values // self.deployment.dense_tp_size


def has_own_sparse_attention(rank: VllmRank) -> bool:
    """Other sparse families go through the dense layer, and claim memory as it does."""
    return rank.model.family in ("deepseek_v32", "glm_moe_dsa") and rank.deployment.release.rules >= (0, 29)


def context_tokens(rank: VllmRank) -> int:
    return min(8 * (rank.limits.length or MOST_CONTEXT_TOKENS), MOST_CONTEXT_TOKENS)
