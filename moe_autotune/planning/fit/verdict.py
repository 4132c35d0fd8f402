"""Whether a stock engine's own allocations fit the budget, and the largest settings at which they do."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from moe_autotune.backends.call_memory import CallMemory
from moe_autotune.backends.space import Space
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.core.units import ceil_div
from moe_autotune.planning.fit.buckets import plan_buckets
from moe_autotune.planning.fit.call_tensors import call_tensors, piece_tensors
from moe_autotune.planning.job import Job
from moe_autotune.planning.plugins import obstacle_to_pieces
from moe_autotune.server.allocator import SEGMENT_BYTES, Allocation
from moe_autotune.server.deployment import Tokens
from moe_autotune.server.pieces import PIECE_MULTIPLE, piece_tokens

_ADVICE_STEP_TOKENS = 256
_ANY_BUDGET_BYTES = _ANY_TOKENS = 2**63


class Verdict(StrEnum):
    """From best to worst."""

    FITS = "fits"
    AT_RISK = "at_risk"  # it depends on what cannot be worked out: overheads, pinned segments or unknown layers
    DOES_NOT_FIT = "does_not_fit"


@dataclass(frozen=True)
class CallPlan:
    """What a stock engine allocates when it runs one kernel. A safe value of 0 means that there is none."""

    job: Job
    memory: CallMemory
    budget_bytes: int
    margin_bytes: int | None = None  # as in `Budget`
    keeps_workspace: bool = False  # as in `Kernel`
    is_checked: bool = True  # as `Kernel.checked`

    @cached_property
    def tokens(self) -> Tokens:
        return self.job.deployment.tokens(self.job.model, self.job.gpu or self.memory.device)

    @property
    def in_pieces(self) -> bool:
        """Whether our plugin runs the calls, in one workspace and without the engine's tuner."""
        return self.memory.space is not None and self.job.deployment.plugin_backend == self.memory.name

    @cached_property
    def bound_obstacle(self) -> str | None:
        """Why MOE_AUTOTUNE_WORKSPACE would do nothing, to follow "because"."""
        if not self.is_checked:
            return "it is not known whether this kernel can run in pieces"
        return obstacle_to_pieces(self.job, self.memory, self.tokens.per_expert)

    @cached_property
    def bound_tokens(self) -> int:
        """The most that MOE_AUTOTUNE_WORKSPACE lets the kernel take at once."""
        bound = self.job.deployment.workspace_bound
        if bound is None or self.bound_obstacle:
            return _ANY_TOKENS
        return piece_tokens(bound, self.memory)

    @property
    def space(self) -> Space:
        """Where the kernel is one that a backend of ours tunes."""
        assert self.memory.space is not None
        return self.memory.space

    @cached_property
    def piece_budget_bytes(self) -> int | None:
        """The `--memory-budget` that `tune` must be given for the plugin's pieces to fit. None if it needs none."""
        whole = self._piece_tokens(_ANY_BUDGET_BYTES)
        tensors = call_tensors(self.job.deployment, self.memory, self.tokens.profile_run, whole)
        allocator = self.job.deployment.allocator
        workspace = Allocation(self.space.workspace_bytes(whole), is_kept=True)
        if allocator.enough_bytes(workspace, tensors) <= self.budget_bytes:
            return None
        others_bytes = allocator.enough_bytes(Allocation(0), tensors)
        left_bytes = (self.budget_bytes - others_bytes) // SEGMENT_BYTES * SEGMENT_BYTES
        return left_bytes if self._piece_tokens(left_bytes) else None

    @cached_property
    def piece_tokens(self) -> int:
        """The most that the plugin gives the kernel at once."""
        return self._piece_tokens(self.piece_budget_bytes or _ANY_BUDGET_BYTES)

    def _piece_tokens(self, budget_bytes: int) -> int:
        cap, reach = self.job.tune_max_num_tokens, self.tokens.serving
        piece = plan_buckets(self.space, cap, reach, budget_bytes).piece_tokens
        piece = min(piece, self.bound_tokens)
        return max(piece, PIECE_MULTIPLE) if piece else 0  # the plugin cuts no finer

    def _call_tokens(self, tokens: int) -> int:
        if self.tokens.per_expert:  # as many rows as this many tokens would make
            return ceil_div(tokens * self.memory.problem.num_local_experts, self.memory.problem.top_k)
        return tokens

    def workspace_bytes(self, tokens: int) -> int:
        """The kernel's own scratch for one call."""
        if self.in_pieces:
            return self.space.workspace_bytes(self.piece_tokens)
        return self.memory.workspace_bytes(min(self._call_tokens(tokens), self.bound_tokens))

    def least_bytes(self, tokens: int) -> int:
        """The room without which a call fails."""
        return self.job.deployment.allocator.least_bytes(self._workspace(tokens), self._tensors(tokens))

    def enough_bytes(self, tokens: int) -> int:
        """The room in which call after call succeeds."""
        return self.job.deployment.allocator.enough_bytes(self._workspace(tokens), self._tensors(tokens))

    def _workspace(self, tokens: int) -> Allocation:
        # A backend's own figure includes tensors that each call allocates, so none of it counts as safe from pinning.
        is_kept = self.in_pieces or (self.keeps_workspace and self.memory.space is None)
        return Allocation(self.workspace_bytes(tokens), self.memory.workspace_tensors, is_kept)

    def _tensors(self, tokens: int) -> list[Allocation]:
        tokens = self._call_tokens(tokens)
        kernel_tokens = min(tokens, self.piece_tokens if self.in_pieces else self.bound_tokens)
        tensors = call_tensors(self.job.deployment, self.memory, tokens, kernel_tokens)
        if kernel_tokens < tokens and not self.in_pieces:
            tensors += piece_tensors(self.memory, tokens, kernel_tokens, self.keeps_workspace)
        return tensors

    @cached_property
    def profile_run_tensor_bytes(self) -> int:
        """The call's input and output, and whatever else it holds beside the workspace."""
        return sum(each.size_bytes for each in self._tensors(self.tokens.profile_run))

    @cached_property
    def profile_run_held_bytes(self) -> tuple[int, int]:
        return self.held_bytes(self.tokens.profile_run)

    def held_bytes(self, tokens: int) -> tuple[int, int]:
        """What a call allocates once and keeps, and what it holds only while it runs."""
        tensors, workspace_bytes = self._tensors(tokens), self.workspace_bytes(tokens)
        kept_bytes = sum(each.size_bytes for each in tensors if each.is_kept)
        if self.in_pieces or self.keeps_workspace:
            kept_bytes += workspace_bytes
        return kept_bytes, workspace_bytes + sum(each.size_bytes for each in tensors) - kept_bytes

    @cached_property
    def profile_run_least_bytes(self) -> int:
        return self.least_bytes(self.tokens.profile_run)

    @cached_property
    def profile_run_enough_bytes(self) -> int:
        return self.enough_bytes(self.tokens.profile_run)

    @cached_property
    def profile_run_workspace_bytes(self) -> int:
        return self.workspace_bytes(self.tokens.profile_run)

    @property
    def serving_workspace_bytes(self) -> int:
        return self.workspace_bytes(self.tokens.serving)

    @property
    def tuner_cap(self) -> int:
        """Where the engine's own tuner stops: 0 if it is off."""
        if self.in_pieces or not self.job.deployment.enable_flashinfer_autotune:
            return 0
        # `auto` is ours alone, so the engine then keeps FlashInfer's default.
        return min(self.job.tune_max_num_tokens or DEFAULT_TUNE_MAX_NUM_TOKENS, self.tokens.profile_run)

    @cached_property
    def tuner_bytes(self) -> int:
        """What the engine's tuner leaves allocated."""
        return self.memory.tuner_bytes(self.tuner_cap) if self.tuner_cap else 0

    @property
    def tuner_peak_bytes(self) -> int:
        return self.memory.tuner_peak_bytes(self.tuner_cap) if self.tuner_cap else 0

    @property
    def while_tuning_bytes(self) -> int:
        """The tuner runs inside a call, whose tensors stay allocated, and makes an input and an output of its own."""
        if not self.tuner_bytes:
            return 0
        own_bytes = 2 * self.memory.hidden_bytes(self.tuner_cap)
        return self.tuner_peak_bytes + own_bytes + self.profile_run_tensor_bytes

    @property
    def has_raised_cap(self) -> bool:
        """Whether the engine's tuner keeps a larger buffer than a stock engine's does."""
        return bool(self.tuner_bytes) and self.tuner_cap > DEFAULT_TUNE_MAX_NUM_TOKENS

    @property
    def late_bytes(self) -> int | None:
        """Under a raised cap, what the KV cache leaves: vLLM sizes it by the profile run, and only then tunes."""
        if self.margin_bytes is None or not self.has_raised_cap:
            return None
        return self.margin_bytes + self.profile_run_workspace_bytes + self.profile_run_tensor_bytes

    @property
    def free_bytes(self) -> int:
        """What a call and the tuner share."""
        return min(self.budget_bytes, self.late_bytes or self.budget_bytes)

    @property
    def room_bytes(self) -> int:
        """What the tuner's buffer leaves for a call."""
        return max(self.free_bytes - self.tuner_bytes, 0)

    @cached_property
    def verdict(self) -> Verdict:
        if self.tokens.profile_run > MAX_TOKENS:
            return Verdict.DOES_NOT_FIT
        if self.room_bytes < self.profile_run_least_bytes or self.while_tuning_bytes > self.free_bytes:
            return Verdict.DOES_NOT_FIT
        return Verdict.FITS if self.room_bytes >= self.profile_run_enough_bytes else Verdict.AT_RISK

    @cached_property
    def safe_max_num_batched_tokens(self) -> int:
        """The largest round batch limit that gives `fits`, with all else unchanged."""

        def limited(limit: int) -> CallPlan:
            return replace(self, job=self.job.changed(self.job.deployment.limited_to(limit)))

        def reach(limit: int) -> int:
            return min(limited(limit).tokens.profile_run, MAX_TOKENS)

        # Past max_num_seqs x max_model_len, a higher limit changes nothing.
        useful = bisect_left(range(MAX_TOKENS), reach(MAX_TOKENS), 1, key=reach)
        largest = _largest(lambda limit: limited(limit).verdict is Verdict.FITS, useful)
        return max(largest, self.tokens.batch_limit if self.verdict is Verdict.FITS else 0)

    @cached_property
    def safe_tune_max_num_tokens(self) -> int:
        """The largest round cap at which the engine's tuner leaves room for one call.

        A cap that is raised on a derived budget must also give `fits` in what the KV cache leaves.
        """
        job = self.job.deployed(enable_flashinfer_autotune=True)

        def leaves_room(cap: int) -> bool:
            capped = replace(self, job=replace(job, tune_max_num_tokens=cap))
            if capped.late_bytes and replace(capped, budget_bytes=capped.late_bytes).verdict is not Verdict.FITS:
                return False
            return capped.verdict is not Verdict.DOES_NOT_FIT

        return _largest(leaves_room, self.tokens.profile_run)


def _largest(holds: Callable[[int], bool], most: int) -> int:
    """`most`, or else the largest round number below it that holds, or else 0."""
    if holds(most):
        return most
    for step in (_ADVICE_STEP_TOKENS, 1):
        values = range(step, most, step)
        # Bisection returns a value that it saw hold, even where tiny buffers make sizes dip as tokens grow.
        if count := bisect_left(values, True, key=lambda value: not holds(value)):
            return values[count - 1]
        most = min(most, step)
    return 0
