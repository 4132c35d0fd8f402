"""Whether a stock engine's own allocations fit the budget, and the largest settings at which they do."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from moe_autotune.backends.space import Space
from moe_autotune.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS, MAX_TOKENS
from moe_autotune.planning.buckets import plan_buckets
from moe_autotune.planning.deployment import Tokens
from moe_autotune.planning.job import Job
from moe_autotune.units import MIB, ceil_div, round_up

# PyTorch's allocator rounds a large segment up to 2 MiB. An expandable one may waste a 20 MiB page at each end.
_SEGMENT_BYTES = 2 * MIB
EXPANDABLE_SLACK_BYTES = 40 * MIB
_ADVICE_STEP_TOKENS = 256


class Verdict(StrEnum):
    """From best to worst."""

    FITS = "fits"
    AT_RISK = "at_risk"  # the workspace fits once but not twice, without expandable segments
    DOES_NOT_FIT = "does_not_fit"


@dataclass(frozen=True)
class EnginePlan:
    """What a stock engine allocates when it runs one backend. A safe value of 0 means that there is none."""

    job: Job
    space: Space
    budget_bytes: int
    margin_bytes: int | None = None  # as in `Budget`

    @cached_property
    def tokens(self) -> Tokens:
        return self.job.deployment.tokens(self.job.model, self.job.gpu or self.space.device)

    @property
    def in_pieces(self) -> bool:
        """Whether our plugin runs the calls, in one workspace and without the engine's tuner."""
        return self.job.deployment.plugin_backend == self.space.name

    def workspace_bytes(self, tokens: int) -> int:
        """What one call needs."""
        if self.in_pieces:
            ours = plan_buckets(self.space, self.job.tune_max_num_tokens, self.tokens.serving, self.budget_bytes)
            return ours.runtime_workspace_bytes or ours.tuning_bytes
        if self.tokens.per_expert:  # as many rows as this many tokens would make
            tokens = ceil_div(tokens * self.space.problem.num_local_experts, self.space.problem.top_k)
        return self.space.engine_workspace_bytes(tokens)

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
        return self.space.engine_tuner_bytes(self.tuner_cap) if self.tuner_cap else 0

    @property
    def tuner_peak_bytes(self) -> int:
        return self.space.engine_tuner_peak_bytes(self.tuner_cap) if self.tuner_cap else 0

    @property
    def has_raised_cap(self) -> bool:
        """Whether the engine's tuner keeps a larger buffer than a stock engine's does."""
        return bool(self.tuner_bytes) and self.tuner_cap > DEFAULT_TUNE_MAX_NUM_TOKENS

    @property
    def late_bytes(self) -> int | None:
        """Under a raised cap, what the KV cache leaves: vLLM sizes it by the profile run, and only then tunes."""
        if self.margin_bytes is None or not self.has_raised_cap:
            return None
        return self.margin_bytes + self.profile_run_workspace_bytes

    @property
    def free_bytes(self) -> int:
        """What the workspace and the tuner share."""
        return min(self.budget_bytes, self.late_bytes or self.budget_bytes)

    @property
    def room_bytes(self) -> int:
        """What the tuner's buffer leaves for the workspace."""
        return max(self.free_bytes - self.tuner_bytes, 0)

    @cached_property
    def verdict(self) -> Verdict:
        if self.tokens.profile_run > MAX_TOKENS:
            return Verdict.DOES_NOT_FIT
        workspace, room = self.profile_run_workspace_bytes, self.room_bytes
        segment = round_up(workspace, _SEGMENT_BYTES)
        if self.in_pieces:
            least = enough = workspace
        elif self.job.deployment.expandable_segments:
            least = enough = min(workspace + EXPANDABLE_SLACK_BYTES, 2 * segment)
        else:  # a small tensor carved from the freed workspace pins its segment, so the next call needs a second
            least, enough = segment, 2 * segment
        if room < least or self.tuner_peak_bytes > self.free_bytes:
            return Verdict.DOES_NOT_FIT
        return Verdict.FITS if room >= enough else Verdict.AT_RISK

    @cached_property
    def safe_max_num_batched_tokens(self) -> int:
        """The largest round batch limit that gives `fits`, with all else unchanged."""

        def limited(limit: int) -> EnginePlan:
            return replace(self, job=replace(self.job, deployment=self.job.deployment.limited_to(limit)[0]))

        def reach(limit: int) -> int:
            return min(limited(limit).tokens.profile_run, MAX_TOKENS)

        # Past max_num_seqs x max_model_len, a higher limit changes nothing.
        useful = bisect_left(range(MAX_TOKENS), reach(MAX_TOKENS), 1, key=reach)
        largest = _largest(lambda limit: limited(limit).verdict is Verdict.FITS, useful)
        return max(largest, self.tokens.batch_limit if self.verdict is Verdict.FITS else 0)

    @cached_property
    def safe_tune_max_num_tokens(self) -> int:
        """The largest round cap at which the engine's tuner leaves room for one workspace.

        A cap that is raised on a derived budget must also give `fits` in what the KV cache leaves.
        """
        deployment = replace(self.job.deployment, enable_flashinfer_autotune=True)

        def leaves_room(cap: int) -> bool:
            job = replace(self.job, deployment=deployment, tune_max_num_tokens=cap)
            capped = replace(self, job=job)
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
