"""What vLLM holds beside weights and MoE workspace, and what that leaves for the KV cache.

What torch allocates is worked out. The rest has a range, from start-up logs that people published (vLLM 0.11 to 0.34):
their line "Free memory on device ... Actual usage is ..." gives each part.
"""

from dataclasses import replace

from moe_autotune.core.device import Family
from moe_autotune.core.units import GIB
from moe_autotune.engines.vllm.blocks import block_table_bytes
from moe_autotune.engines.vllm.buffers import attention_workspace_bytes, buffer_bytes, early_workspace_bytes
from moe_autotune.engines.vllm.deployment import VllmRank
from moe_autotune.engines.vllm.step import Step
from moe_autotune.server.deployment import PLUGIN_BACKEND
from moe_autotune.server.kv_cache import Usage
from moe_autotune.server.overhead import Guess, Overhead, may_be_older

# In GiB: the lowest, the expected and the highest. Each is for one GPU, for several on PCIe, and for several on NVLink.
_CONTEXT = (0.4, 0.5, 0.7), (0.4, 0.7, 1.3), (0.8, 1.7, 2.6)  # CUDA and NCCL, before vLLM counts what is free
_LOADED = (0, 0.25, 0.5), (0.1, 0.4, 1.0), (0.3, 1.0, 1.7)  # kernels, and NCCL's later buffers
_GRAPHS = (0.3, 0.6, 1.3), (0.3, 0.8, 2.4), (0.4, 1.2, 3.2)  # their objects, for 512 tokens and more
_ALL2ALL = (0.5, 1.5, 2.5)  # DeepEP's buffers and their like
_HOST = (3, 8, 14)  # the server's processes and the page cache, where the host shares the GPU's memory
_DRAFT_HEAD = (0, 1, 4)  # for a draft model that is not described
_ENCODER = (0.25, 1.25, 2.5)  # the peak for the largest image or video, which the processor's own config sets
_UNTRACED = (-0.1, 0, 0.5)  # how far our sum of torch's tensors has been from real starts
_FULL_GRAPH_TOKENS = 512
_MOST_SPLITS, _TILE = 128, 64
_OLDER_LOGIT_COPIES = 5  # a sampler that sorts holds 9.5 in all, and today's 4.5
_LEAST_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75  # what the extensible cache keeps free: the second, of a step's peak


def cache_bytes(rank: VllmRank, usage: Usage) -> int:
    """What is left for the cache, as in its `v1/worker/extensible_kv_cache.py`. It may be negative."""
    deployment = rank.deployment
    if deployment.kv_cache_memory_bytes:  # the utilisation then limits nothing
        return usage.free_bytes - usage.resident_bytes - usage.tuner_bytes - usage.peak_bytes
    # vLLM counts against its share only what it takes once CUDA and NCCL are up.
    share = deployment.memory_share(rank.model, rank.device)
    allowed_bytes = int(rank.device.memory_bytes * share) + usage.overhead.context_bytes
    if not deployment.has_extensible_cache:
        return allowed_bytes - usage.resident_bytes - usage.profiled_bytes
    margin_bytes = max(_LEAST_MARGIN_BYTES, int(_MARGIN_SHARE * usage.peak_bytes))
    allowed_bytes = min(allowed_bytes, usage.free_bytes - margin_bytes)
    return allowed_bytes - usage.resident_bytes - usage.tuner_bytes - max(usage.peak_bytes, growth_bytes(usage))


def growth_bytes(usage: Usage) -> int:
    """What the allocator takes from the GPU for one real step. It keeps the segments that the step has freed."""
    call_bytes, logit_bytes = usage.step_call_bytes, usage.overhead.logit_bytes
    # The logits can reuse the call's segments only if those are much larger.
    large_bytes = max(call_bytes, min(call_bytes, logit_bytes) + logit_bytes)
    return usage.overhead.step_bytes + large_bytes


def find_overheads(rank: VllmRank) -> list[Overhead]:
    deployment, limits = rank.deployment, rank.limits
    step = Step(rank, limits.batch_tokens)
    # PCP splits a real batch until it is sampled, but never the profile run's.
    share_tokens = deployment.largest_share(limits.batch_tokens, limits.seqs)
    real_step = step if share_tokens == step.tokens else Step(rank, share_tokens)
    profiled_bytes = step.profile_peak_bytes
    if not (0, 29) <= deployment.release.rules < (0, 33):  # those profile only the plainest sampling
        profiled_bytes = max(profiled_bytes, step.sampler_bytes)
    peaks = (step.sampler_bytes, real_step.layer_peak_bytes, step.logprob_peak_bytes, step.context_peak_bytes)
    graph_share = _graph_tokens(rank) / limits.batch_tokens
    graph_pool_bytes = int(graph_share * (step.beside_experts_bytes + step.layer_bytes))
    worked_out = Overhead(
        context_bytes=0,
        resident_bytes=buffer_bytes(rank) + block_table_bytes(rank) + graph_pool_bytes - early_workspace_bytes(rank),
        workspace_bytes=max(attention_workspace_bytes(rank), _output_bytes(rank)),
        num_workspaces=deployment.num_workspaces,
        kept_call_share=graph_share + _pinned_share(rank),
        forward_bytes=step.beside_experts_bytes,
        step_bytes=real_step.reserved_bytes,
        logit_bytes=step.logprob_bytes,
        profiled_bytes=profiled_bytes,
        other_peak_bytes=max(profiled_bytes, *peaks),
    )
    return [_with_guesses(worked_out, rank, guess, step.logit_bytes) for guess in Guess]


def _with_guesses(overhead: Overhead, rank: VllmRank, guess: Guess, logit_bytes: int) -> Overhead:
    has_encoder = rank.deployment.takes_media(rank.model) and rank.stage.is_first
    encoder_bytes = _pick(_ENCODER, guess) if has_encoder else 0
    return replace(
        overhead,
        context_bytes=_pick(_CONTEXT[_link(rank)], guess),
        unseen_bytes=_unseen_bytes(rank, guess, logit_bytes),
        profiled_bytes=max(overhead.profiled_bytes, encoder_bytes),
        other_peak_bytes=max(overhead.other_peak_bytes, encoder_bytes),
    )


def _pick(sizes_gib: tuple[float, float, float], guess: Guess) -> int:
    return int(sizes_gib[guess] * GIB)


def _link(rank: VllmRank) -> int:
    """Data-centre GPUs from Hopper on sit on NVLink switches, for which NCCL keeps larger buffers."""
    if rank.deployment.num_gpus == 1:
        return 0
    return 2 if rank.device.has_wide_mma else 1


def _graph_tokens(rank: VllmRank) -> int:
    """Of one rank, in the largest graph. What a step of that size allocates stays in the graphs' own pool."""
    deployment = rank.deployment
    return deployment.graph_tokens(rank.model, rank.device, is_decode=False) // deployment.data_parallel_size


def _unseen_bytes(rank: VllmRank, guess: Guess, logit_bytes: int) -> int:
    deployment, link = rank.deployment, _link(rank)
    graph_share = min(_graph_tokens(rank) / _FULL_GRAPH_TOKENS, 1)
    is_draft_described = deployment.loads_draft_layers and bool(rank.model.body.draft_layers)
    parts = [
        ((0, 0, _OLDER_LOGIT_COPIES * logit_bytes / GIB), may_be_older(deployment)),
        ((0, 1, 2), _split_sum_bytes(rank) / GIB),
        (_LOADED[link], 1),
        (_UNTRACED, 1),
        (_GRAPHS[link], (1 + 3 * graph_share) / 4 if deployment.has_graphs else 0),
        (_ALL2ALL, deployment.has_all2all_buffers),
        (_HOST, rank.device.host_bytes > 0),
        (_DRAFT_HEAD, deployment.has_draft and not is_draft_described),
    ]
    return sum(int(times * _pick(sizes_gib, guess)) for sizes_gib, times in parts)


def _split_sum_bytes(rank: VllmRank) -> int:
    """A draft step decodes every sequence beside a long prompt, and FlashAttention 3 then splits each one's keys.

    It holds float32 sums for each split. Its own heuristic picks how many, up to a number that fills the GPU.
    """
    cache = next(iter(rank.model.body.dense_latents), None)
    if cache is None or not rank.deployment.has_draft or rank.device.family is not Family.HOPPER:
        return 0
    heads = max(rank.query_heads(cache), 1)
    splits = min(_MOST_SPLITS, rank.device.sm_count * _TILE // heads, rank.limits.batch_tokens // _TILE)
    return 4 * splits * rank.limits.seqs * heads * cache.head_values


def _output_bytes(rank: VllmRank) -> int:
    """The workspace has room for the output of all gathered tokens, unless the kernel routes by itself."""
    if rank.kernel is None or rank.kernel.is_monolithic or rank.kernel.is_batched:
        return 0
    return rank.kernel.memory.hidden_bytes(rank.deployment.tokens(rank.model, rank.device).profile_run)


def _pinned_share(rank: VllmRank) -> float:
    """Of a MoE call's memory, what cannot be released when the cache is sized.

    With dense latent attention, the last step before that is a tiny one. For block FP8, CUTLASS still allocates its FP8
    buffer at the largest size that it has seen, and attention's small tensors then settle in that segment.
    """
    kernel = rank.kernel
    if not (kernel and kernel.name == PLUGIN_BACKEND and kernel.problem.format.block_scaled):
        return 0
    if not (rank.model.body.dense_latents and rank.deployment.has_extensible_cache):
        return 0
    depth = max(kernel.hidden_size, kernel.intermediate_size)
    return depth / (3 * depth + 2 * kernel.padded.up_size)
