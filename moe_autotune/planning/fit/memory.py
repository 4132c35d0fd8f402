"""Where one GPU's memory goes when the server starts."""

from dataclasses import dataclass, replace

from moe_autotune.core.device import Device
from moe_autotune.core.formats import Precision
from moe_autotune.planning.fit.verdict import CallPlan
from moe_autotune.planning.job import Job
from moe_autotune.server.checkpoint import Checkpoint
from moe_autotune.server.deployment import Limits
from moe_autotune.server.kernel import AUTO, Kernel
from moe_autotune.server.kv_cache import Request, Usage, is_known_dtype
from moe_autotune.server.rank import Rank
from moe_autotune.server.weights import PipelineStage

_LEAST_FITTED_TOKENS = 4096  # a context that is fitted to the cache is of little use below this


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Per GPU, on the pipeline stage that has least to spare."""

    total_bytes: int
    stage: PipelineStage
    workspace_bytes: int  # the MoE kernel's own scratch
    overhead_bytes: int  # expected
    usage: Usage  # expected
    # What is left for the KV cache under the highest, the expected and the lowest overhead. Each may be negative.
    least_room_bytes: int
    room_bytes: int
    most_room_bytes: int
    # Where the cache takes a fixed share: what is left beside it once a batch runs, as judged and at best.
    spare_bytes: tuple[int, int] | None
    given_cache_bytes: int | None  # where a flag fixes the cache's size
    limits: Limits
    request: Request | None  # of the full length
    cache_gap: str | None  # why there is none

    @property
    def weights_bytes(self) -> int | None:
        return self.stage.weights_bytes if self.stage.is_sized else None

    @property
    def kv_cache_bytes(self) -> int | None:
        """Expected."""
        if self.given_cache_bytes:
            return self.given_cache_bytes
        return max(self.room_bytes, 0) if self.stage.is_sized else None

    @property
    def kv_cache_range_bytes(self) -> tuple[int, int] | None:
        if self.given_cache_bytes:
            return self.given_cache_bytes, self.given_cache_bytes
        return (max(self.least_room_bytes, 0), max(self.most_room_bytes, 0)) if self.stage.is_sized else None

    @property
    def concurrency(self) -> float | None:
        """How many requests of the full length the cache holds at once."""
        if self.kv_cache_bytes is None or self.request is None or not self.request.size_bytes:
            return None
        requests = max(self.kv_cache_bytes - self.request.pool_bytes, 0) / self.request.size_bytes
        most_tokens, length = self.request.most_tokens, self.limits.length
        return min(requests, most_tokens / length) if most_tokens and length else requests

    @property
    def kv_cache_tokens(self) -> int | None:
        """Of one DP rank, counted as in vLLM's log."""
        if self.concurrency is None or self.limits.length is None:
            return None
        return int(self.concurrency * self.limits.length)


def plan_memory(job: Job, ranks: list[Rank], call: CallPlan | None, budget_bytes: int, free_bytes: int) -> Memory:
    """`call` is that of the MoE kernel, if the engine has one for the job."""
    calls = list(filter(None, [call, _draft_call(job, ranks[0].device, budget_bytes)]))
    memories = [_stage_memory(job, rank, calls, free_bytes) for rank in ranks]
    return min(memories, key=_spare)


def _draft_call(job: Job, device: Device, budget_bytes: int) -> CallPlan | None:
    """Of a draft layer that a quantized checkpoint leaves in 16 bits. Any other shares the model's workspace."""
    is_wide = any(layer.has_wide_experts for layer in job.model.body.draft_layers)
    if not (job.deployment.loads_draft_layers and is_wide):
        return None
    model = replace(job.model, precision=Precision.BF16, per_channel=False, checkpoint=Checkpoint())
    # A kernel that does not take 16 bits can only be the model's, so the draft must have been given another.
    for name in (job.deployment.moe_backend, AUTO):
        draft = replace(job.deployed(moe_backend=name), model=model)
        if isinstance(kernel := draft.kernel(device), Kernel):
            return CallPlan(draft, kernel.memory, budget_bytes, None, kernel.keeps_workspace, kernel.checked)
    return None


def _spare(memory: Memory) -> tuple[float, int]:
    needed_bytes = memory.request.size_bytes if memory.request else 0
    return max(memory.room_bytes, 0) / max(needed_bytes, 1), memory.room_bytes


def _stage_memory(job: Job, rank: Rank, calls: list[CallPlan], free_bytes: int) -> Memory:
    deployment, device, stage, limits = job.deployment, rank.device, rank.stage, rank.limits
    kept_bytes = max((call.profile_run_held_bytes[0] for call in calls), default=0)
    lowest, usual, highest = job.engine.find_overheads(rank)
    expected = Usage(
        free_bytes=free_bytes,
        weights_bytes=stage.weights_bytes,
        kept_bytes=kept_bytes,
        call_bytes=max((call.profile_run_held_bytes[1] for call in calls), default=0),
        step_call_bytes=max((call.held_bytes(call.tokens.serving)[1] for call in calls), default=0),
        tuner_bytes=sum(call.tuner_bytes for call in calls),
        overhead=usual,
    )
    low, high = replace(expected, overhead=lowest), replace(expected, overhead=highest)

    def room_bytes(usage: Usage) -> int:
        return job.engine.cache_bytes(rank, usage)

    def spare_bytes(usage: Usage) -> int:
        return free_bytes - max(room_bytes(usage), 0) - usage.resident_bytes - usage.tuner_bytes - usage.peak_bytes

    workspace_bytes = max((call.profile_run_workspace_bytes for call in calls), default=0)
    workspace_bytes += (expected.overhead.num_workspaces - 1) * kept_bytes
    held_bytes = expected.resident_bytes + expected.tuner_bytes + expected.peak_bytes
    cache_gap = _cache_gap(job, limits)
    has_fixed_share = job.engine.fills_memory_first or deployment.tunes_after_cache
    judged = expected if job.engine.fills_memory_first else high
    return Memory(
        total_bytes=device.memory_bytes,
        stage=stage,
        workspace_bytes=workspace_bytes,
        overhead_bytes=held_bytes - stage.weights_bytes - workspace_bytes,
        usage=expected,
        least_room_bytes=room_bytes(high),
        room_bytes=room_bytes(expected),
        most_room_bytes=room_bytes(low),
        spare_bytes=(spare_bytes(judged), spare_bytes(low)) if has_fixed_share else None,
        given_cache_bytes=deployment.kv_cache_memory_bytes,
        limits=limits,
        request=None if cache_gap else _request(job, rank, expected),
        cache_gap=cache_gap,
    )


def _cache_gap(job: Job, limits: Limits) -> str | None:
    if job.model.body.cache_gap:
        return job.model.body.cache_gap
    if not job.engine.sizes_packed_caches and any(each.is_packed for each in job.model.body.attentions):
        return f"{job.engine.title}'s layout of this model's cache is not known"
    if not is_known_dtype(job.deployment):
        return f"the cache's dtype, {job.deployment.kv_cache_dtype[:40]}, is not known"
    return None if limits.length else "neither the config nor a flag gives the context's length"


def _request(job: Job, rank: Rank, usage: Usage) -> Request:
    request = job.engine.size_request(rank, rank.limits, usage)
    if not job.deployment.fits_model_len:
        return request
    short = replace(rank.limits, length=min(rank.limits.length or 0, _LEAST_FITTED_TOKENS))
    shortest = job.engine.size_request(rank, short, usage)
    return replace(request, least_cache_bytes=shortest.least_cache_bytes)
