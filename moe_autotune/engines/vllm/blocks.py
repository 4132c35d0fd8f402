"""How vLLM divides its KV cache into blocks, and how many a request takes (its `v1/core/kv_cache_planning.py`).

Layers form groups, which draw equal blocks from one pool. A layer's part of a block is its page.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from moe_autotune.core.units import ceil_div, round_up
from moe_autotune.engines.vllm.deployment import VllmRank
from moe_autotune.server.body import Attention, State, count_caches
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kv_cache import Request, Usage, state_bytes, token_bytes

_LATENT_HYBRID_TOKENS = 128  # the step by which blocks grow beside latent attention
# DeepSeek-V4's. An entry has its rotary part in 16 bits, the rest in FP8, and scales.
_COMPRESSED_BLOCK_TOKENS, _WINDOW_BLOCK_TOKENS = 256, 64
_ENTRY_EXTRA_BYTES, _PAGE_MULTIPLE = 72, 576
_INDEX_SCALE_BYTES, _INDEX_PAGE_KEYS = 4, 32


class Group(NamedTuple):
    blocks: int  # that one request takes
    block_tokens: int


class Pool(NamedTuple):
    block_bytes: int
    groups: list[Group]


class _Kind(NamedTuple):
    """Pages of one kind can share a group."""

    group: Group
    is_state: bool = False
    name: object = None  # tells apart kinds that agree in all else


def size_request(rank: VllmRank, limits: Limits, usage: Usage) -> Request:
    """For one request of the full length, whatever the cache's size."""
    planner = _Planner(rank, limits)
    pool = planner.pool()
    blocks = sum(group.blocks for group in pool.groups)
    return Request(
        size_bytes=blocks * pool.block_bytes,
        least_cache_bytes=(blocks + 1) * pool.block_bytes,  # one block is never given out
        block_bytes=pool.block_bytes,
        has_states=bool(planner.state_sizes),
    )


def block_table_bytes(rank: VllmRank) -> int:
    """Each group lists the blocks of every sequence at the full length, once as stored and once for the step."""
    limits = rank.limits
    if rank.model.body.cache_gap or not limits.length:
        return 0
    groups = _Planner(rank, limits).pool().groups
    return 2 * 4 * limits.seqs * sum(ceil_div(limits.length, group.block_tokens) for group in groups)


class _Planner:
    def __init__(self, rank: VllmRank, limits: Limits) -> None:
        assert limits.length
        self.deployment, self.model = rank.deployment, rank.model
        self._length, self._batch_tokens = limits.length, limits.batch_tokens
        self._caches = count_caches(rank.stage.layers)
        self._rates: dict[Attention, int] = {}  # the bytes of a token
        self.state_sizes: dict[State, int] = {}
        for cache in self._caches:
            if isinstance(cache, State):
                self.state_sizes[cache] = state_bytes(cache, rank.deployment, rank.model, is_float32=cache.is_float32)
            else:
                self._rates[cache] = token_bytes(cache, rank.deployment, rank.model, rank.device)

    def pool(self) -> Pool:
        if any(cache.compression for cache in self._rates):
            return _packed(self._compressed_pages(), pads_blocks=self.deployment.release.rules < (0, 29))
        spans = {(cache.window, cache.chunk) for cache in self._rates}
        if not self.state_sizes and len(spans) == 1:
            return self._one_group(*spans.pop())
        if not self.state_sizes and (not spans or self.deployment.disable_hybrid_kv_cache_manager):
            return self._one_group(None, None)  # windows then save nothing
        if any(cache.has_top_k for cache in self._rates):
            block_bytes, groups = _packed(self._sparse_pages())
            return Pool(round_up(block_bytes, self._pooled_stride_bytes), groups)
        return self._equal_pages()

    def _one_group(self, window: int | None, chunk: int | None) -> Pool:
        tokens = self.deployment.block_tokens
        block_bytes = tokens * sum(rate * self._caches[cache] for cache, rate in self._rates.items())
        return Pool(block_bytes, [self._group(tokens, window, chunk)])

    def _equal_pages(self) -> Pool:
        """Every layer gets a page of one size, and every group as many layers."""
        largest_rate = max(self._rates.values(), default=1)
        largest_tokens = self._block_tokens(largest_rate)
        page_bytes = largest_tokens * largest_rate
        counts = self._caches.values()
        group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)  # the first, where it pads less
        groups = []
        for cache, count in self._caches.items():
            if isinstance(cache, State):
                group = self._state_group(largest_tokens)
            else:  # a smaller page holds more tokens if it divides the largest, and is padded otherwise
                rate = largest_rate if largest_rate % self._rates[cache] else self._rates[cache]
                group = self._group(page_bytes // rate, cache.window, cache.chunk)
            groups += [group] * ceil_div(count, group_size)
        return Pool(page_bytes * group_size, groups)

    @property
    def _latent_rate(self) -> int:
        return max(rate - cache.index_bytes // cache.index_pool for cache, rate in self._rates.items())

    @property
    def _pooled_stride_bytes(self) -> int:
        """Where an indexer pools its keys, a block is a whole number of latents, and of the indexer's own pages."""
        pooled = [_INDEX_PAGE_KEYS * cache.index_bytes for cache in self._rates if cache.index_pool > 1]
        return math.lcm(self._latent_rate, *filter(None, pooled)) if pooled else 1

    def _sparse_pages(self) -> dict[_Kind, Counter[int]]:
        """Of sparse latent attention among windows or states. Its indexer has a page of its own."""
        latent_rate = self._latent_rate
        tokens = self._block_tokens(latent_rate)
        pages: dict[_Kind, Counter[int]] = defaultdict(Counter)
        for cache, count in self._caches.items():
            if isinstance(cache, State):
                pages[_Kind(self._state_group(tokens), is_state=True)][tokens * latent_rate] += count
                continue
            kind = _Kind(self._group(tokens, cache.window), name=cache.window)
            pages[kind][tokens * latent_rate] += count
            if cache.index_bytes:
                pages[kind][tokens // cache.index_pool * cache.index_bytes] += count
            if cache.index_bytes and cache.index_pool > 1:  # the keys and gates of the pool that is not yet full
                ring_bytes = 2 * cache.index_pool * (cache.index_bytes - _INDEX_SCALE_BYTES) * self.model.dtype_bytes
                pages[_Kind(Group(1, self._length), is_state=True)][ring_bytes] += count
        return pages

    def _compressed_pages(self) -> dict[_Kind, Counter[int]]:
        """Each layer has a window. Most have compressed entries too, and float32 rows for tokens that await theirs."""
        tokens = self.deployment.block_size or _COMPRESSED_BLOCK_TOKENS
        pages: dict[_Kind, Counter[int]] = defaultdict(Counter)

        def add(block_tokens: int, window: int | None, size_bytes: int, count: int) -> None:
            kind = _Kind(self._group(block_tokens, window), name=window)
            pages[kind][round_up(size_bytes, _PAGE_MULTIPLE)] += count

        for cache in self._rates:
            count, ratio, entry_bytes = self._caches[cache], cache.compression, self._entry_bytes(cache)
            add(_WINDOW_BLOCK_TOKENS, cache.window, _WINDOW_BLOCK_TOKENS * entry_bytes, count)
            parts = [(entry_bytes, cache.head_values)] if ratio > 1 else []
            parts += [(cache.index_bytes, cache.index_bytes - _INDEX_SCALE_BYTES)] if cache.index_bytes else []
            # Under an indexer, entries overlap: each draws on two runs of tokens.
            runs, waiting_tokens = (2, 4) if cache.index_bytes else (1, 8)
            for size_bytes, values in parts:
                add(tokens, None, max(tokens // ratio, 1) * size_bytes, count)
                add(waiting_tokens, runs * ratio, waiting_tokens * runs * 2 * values * 4, count)
        return pages

    def _entry_bytes(self, cache: Attention) -> int:
        """Only FlashInfer's kernel has a 16-bit cache."""
        is_flashinfer = "flashinfer" in (self.deployment.attention_backend or "").lower()
        is_wide = is_flashinfer and not self.deployment.kv_cache_dtype.startswith("fp8")
        return cache.head_values * self.model.dtype_bytes if is_wide else cache.head_values + _ENTRY_EXTRA_BYTES

    def _block_tokens(self, rate: int) -> int:
        """Beside recurrent layers, blocks grow until one layer's page holds a state."""
        tokens = self.deployment.block_tokens
        if not self.state_sizes:
            return tokens
        step = max(tokens, _LATENT_HYBRID_TOKENS if any(cache.is_latent for cache in self._rates) else 0)
        return max(round_up(ceil_div(max(self.state_sizes.values()), rate), step), step)

    def _state_group(self, block_tokens: int) -> Group:
        copies = 3 if self.deployment.enable_prefix_caching else 1
        return Group(copies + self.deployment.num_speculative_tokens, block_tokens)

    def _group(self, block_tokens: int, window: int | None, chunk: int | None = None) -> Group:
        deployment = self.deployment
        batches = deployment.pipeline_parallel_size + 1 if deployment.release.rules >= (0, 26) else 1
        in_flight = batches * self._batch_tokens
        if window:
            blocks = ceil_div(min(window - 1 + in_flight, self._length), block_tokens) + 1
        elif chunk:
            blocks = ceil_div(min(chunk + in_flight, self._length), block_tokens)
        else:
            blocks = ceil_div(self._length, block_tokens * deployment.decode_context_parallel_size)
        return Group(blocks, block_tokens)


def _packed(pages: dict[_Kind, Counter[int]], *, pads_blocks: bool = False) -> Pool:
    """Pages keep their sizes, and a block is as large as the widest group's.

    A kind with equally many pages of each size is a pattern that repeats. Patterns are cut into groups of one length.
    """
    repeats = {kind: max(sizes.values()) for kind, sizes in pages.items() if len(set(sizes.values())) == 1}
    shortest = max((count for kind, count in repeats.items() if len(pages[kind]) > 1), default=0)
    longest = max(repeats.values(), default=1)
    lengths = range(longest, (shortest or longest) - 1, -1)
    length = min(lengths, key=lambda each: sum(-count % each for count in repeats.values()))
    cuts = {kind: ceil_div(repeats.get(kind, 1), length) for kind in pages}

    def width_bytes(kind: _Kind) -> int:
        return sum(size_bytes * ceil_div(count, cuts[kind]) for size_bytes, count in pages[kind].items())

    block_bytes = max(max(sizes) if kind.is_state else width_bytes(kind) for kind, sizes in pages.items())
    if pads_blocks:  # older releases gave each block the pattern's whole length
        block_bytes = length * max(sum(sizes) for sizes in pages.values())
    for kind in (kind for kind in pages if kind.is_state):  # states never widen the block
        cuts[kind] = max(cuts[kind], ceil_div(pages[kind].total(), block_bytes // max(pages[kind])))
    return Pool(block_bytes, [kind.group for kind, count in cuts.items() for _ in range(count)])
