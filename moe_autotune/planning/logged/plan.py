"""The plan of a logged server, or of one that differs from it by some flags, on the same kind of GPU."""

from dataclasses import replace
from functools import cached_property, lru_cache

from moe_autotune.core.device import Device
from moe_autotune.core.errors import LayoutError
from moe_autotune.core.units import GIB, format_bytes
from moe_autotune.planning.fit.memory import Memory
from moe_autotune.planning.fit.reasons import Reason, gap
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.logged import measured
from moe_autotune.planning.logged.no_layout import NoLayoutPlan
from moe_autotune.planning.logged.start import LoggedStart
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.server.model import Model
from moe_autotune.server.start_log import Cause, Failure, StartLog

MEMORY_CAUSES = (Cause.WEIGHTS, Cause.WORKSPACE, Cause.KV_CACHE)

_UNSEEN = "Our arithmetic does not show what stopped the logged start, so only a start will tell if this cures it."


class LoggedPlan(ServerPlan):
    """What the log shows overrules the arithmetic, for as long as the changed flags leave it valid."""

    def replanned(self, job: Job) -> ServerPlan:
        return plan_with_log(job, self.device, self.free_bytes)

    @property
    def log(self) -> StartLog:
        assert self.job.logged
        return self.job.logged.log

    @property
    def logged(self) -> "LoggedPlan":
        """The plan with no flag changed."""
        return _as_logged(self.job.logged, self.device)

    @cached_property
    def is_changed(self) -> bool:
        job, logged = self.job, self.logged.job
        is_same_flags = replace(job.deployment, release=logged.deployment.release) == logged.deployment
        is_same_limits = (job.tune_max_num_tokens, job.memory_budget_bytes) == (logged.tune_max_num_tokens, None)
        return not (is_same_flags and is_same_limits and self._is_same_model and self._is_same_release)

    @cached_property
    def _is_same_model(self) -> bool:
        return _essence(self.job.model) == _essence(self.logged.job.model)

    @property
    def _is_same_release(self) -> bool:
        return self.job.deployment.release.nearest == self.logged.job.deployment.release.nearest

    def _keeps(self, *settings: str) -> bool:
        new, old = self.job.deployment, self.logged.job.deployment
        return all(getattr(new, key) == getattr(old, key) for key in settings)

    @cached_property
    def holds_weights(self) -> bool:
        """Whether each GPU has the weights that it had."""
        is_same_size = self.estimate.stage.weights_bytes == self.logged.estimate.stage.weights_bytes
        return self._is_same_model and self._keeps("num_gpus") and is_same_size

    @property
    def holds_overhead(self) -> bool:
        """Whether the logged KV cache says how much is left beside the weights."""
        is_measured = self.log.kv_cache_bytes is not None and not self.logged.estimate.given_cache_bytes
        return is_measured and self.holds_weights and self._is_same_release and self._keeps("exchange")

    @property
    def _holds_token_size(self) -> bool:
        """Engines count the tokens of windows and recurrent states in ways of their own."""
        body = self.job.model.body
        is_plain = not body.states and not any(each.window or each.chunk for each in body.attentions)
        is_same = self.holds_weights and self._keeps("kv_cache_dtype", "dense_tp_size")
        return is_plain and is_same and not self.job.deployment.fits_model_len

    @cached_property
    def memory(self) -> Memory:
        log, memory, logged = self.log, self.estimate, self.logged.estimate
        if log.weights_bytes and self.holds_weights:
            memory, logged = (measured.with_measured_weights(m, logged, log.weights_bytes) for m in (memory, logged))
        if self._holds_token_size:
            memory = measured.with_measured_tokens(memory, logged, log)
        if self.holds_overhead:
            return measured.with_measured_cache(memory, logged, log, is_changed=self.is_changed)
        if log.kv_cache_bytes is not None and self._is_same_model and not logged.given_cache_bytes:
            return measured.with_doubt(memory, self.logged.estimate, log.kv_cache_bytes)
        return memory

    @cached_property
    def refusals(self) -> list[str]:
        """Less those that the logged server got past, as it may by a variable that no log shows."""
        got_past = self.log.is_started or self.log.cause in MEMORY_CAUSES
        disproved = self.logged._refusals_by_rule if got_past else []
        return [text for text in self._refusals_by_rule if text not in disproved]

    @cached_property
    def foreseen(self) -> list[Reason]:
        """The reasons that follow from the measured memory, whatever became of the start."""
        reasons = self._find_reasons()
        is_weighed = self.holds_overhead and self.log.weights_bytes
        return [each for each in reasons if not (is_weighed and each.is_gap and each.kind == Cause.WEIGHTS)]

    @cached_property
    def reasons(self) -> list[Reason]:
        failure = self.log.failure
        if self.log.is_started:
            return self._after_a_start() if self.is_changed else []
        if failure is None:
            return self.foreseen
        if self.is_changed:
            return [*self._after_a_failure(failure), *self.foreseen]
        certain = [each for each in self.foreseen if each.verdict is Verdict.DOES_NOT_FIT]
        if failure.cause is Cause.KV_CACHE:  # the error has the same sum
            certain = [each for each in certain if each.kind != failure.cause]
        return [Reason(failure.cause, Verdict.DOES_NOT_FIT, failure.explanation), *certain]

    @property
    def is_failure_foreseen(self) -> bool:
        """Whether the arithmetic finds what stopped the logged start, and so can be trusted to find a cure."""
        cause, logged = self.log.cause, self.logged
        if self.log.failure and cause is Cause.REFUSED:
            return any(map(self.log.failure.agrees_with, logged.refusals))
        kinds = {cause, Cause.WEIGHTS} if cause in MEMORY_CAUSES else set()
        return any(each.kind in kinds and not each.is_gap for each in logged.foreseen)

    def _after_a_start(self) -> list[Reason]:
        """A reason that the logged server had too is disproved. A grave one may have hidden others, though."""
        reasons = []
        for reason in self.foreseen:
            if reason not in self.logged.foreseen or (reason.is_gap and not self._asks_no_more(reason)):
                reasons.append(reason)
            elif reason.verdict is Verdict.DOES_NOT_FIT:
                text = "By our arithmetic the logged server could not start either, so it cannot judge this change."
                reasons.append(Reason(reason.kind, Verdict.AT_RISK, text))
        return reasons

    def _asks_no_more(self, reason: Reason) -> bool:
        """For a request that we cannot size: whether it is no longer than it was, in no smaller a cache."""
        new, old = self.memory, self.logged.memory
        is_shorter = (new.limits.length or 0) <= (old.limits.length or 0)
        is_as_large = self.holds_overhead and new.room_bytes >= old.room_bytes
        return reason.kind == Cause.KV_CACHE and is_shorter and self._keeps("kv_cache_dtype") and is_as_large

    def _after_a_failure(self, failure: Failure) -> list[Reason]:
        """Whether the change reaches what stopped the logged start."""
        kind = failure.cause
        if not self._is_same_model or self._is_within_limit(failure):
            return []
        if failure.limit and kind is Cause.REFUSED:
            return [Reason(kind, Verdict.DOES_NOT_FIT, failure.explanation)]
        if kind not in MEMORY_CAUSES:
            return [] if self.is_failure_foreseen else [gap(kind, _UNSEEN)]
        gain_bytes = self._gain_bytes(failure)
        is_same_allocator = self._keeps("allocator")
        if self.is_failure_foreseen and (gain_bytes > failure.short_bytes or not failure.asked_bytes):
            return []
        if gain_bytes <= failure.short_bytes and is_same_allocator and self._is_same_release:
            freed = f"only {format_bytes(gain_bytes)}" if gain_bytes > 0 else "nothing"
            return [Reason(kind, Verdict.DOES_NOT_FIT, f"{failure.explanation} This change frees {freed} for that.")]
        if self.is_failure_foreseen and not is_same_allocator:
            return []
        # The error gives only the first allocation that failed. More may have been still to come.
        ample_bytes = failure.short_bytes + failure.asked_bytes + GIB
        if kind is Cause.WEIGHTS:
            ample_bytes = max(ample_bytes, self.logged.estimate.stage.weights_bytes // 4)
        return [Reason(kind, Verdict.AT_RISK, _UNSEEN, is_gap=gain_bytes >= ample_bytes)]

    def _is_within_limit(self, failure: Failure) -> bool:
        if (limit := failure.limit) is None:
            return False
        limits, share = self.estimate.limits, self.memory_share
        values = {"max_model_len": limits.length, "max_num_seqs": limits.seqs, "gpu_memory_utilization": share}
        value = values[limit.setting]
        return value is not None and (value <= limit.value if limit.is_most else value >= limit.value)

    def _gain_bytes(self, failure: Failure) -> int:
        """How much more there is of what ran out, by arithmetic for both."""
        new, old = self.estimate, self.logged.estimate
        weights_bytes = old.stage.weights_bytes - new.stage.weights_bytes
        if failure.cause is Cause.WEIGHTS:
            return weights_bytes
        if failure.cause is Cause.KV_CACHE and not failure.asked_bytes:
            needs = [each.request.least_cache_bytes if each.request else 0 for each in (old, new)]
            is_for_seqs = failure.limit is not None and failure.limit.setting == "max_num_seqs"
            return new.room_bytes - old.room_bytes + (0 if is_for_seqs else needs[0] - needs[1])
        beside_bytes = old.workspace_bytes + old.overhead_bytes - new.workspace_bytes - new.overhead_bytes
        if not (failure.is_after_cache or failure.cause is Cause.KV_CACHE):
            return weights_bytes + beside_bytes
        # The cache takes what lighter weights leave, but a lighter batch still needs less after it.
        cache_bytes = (old.kv_cache_bytes or 0) - (new.kv_cache_bytes or 0)
        return max(weights_bytes + beside_bytes + cache_bytes, beside_bytes)


def plan_with_log(job: Job, device: Device, free_bytes: int | None = None) -> ServerPlan:
    """As `make_plan`, but with what the job's log shows, if it has one of that GPU."""
    try:
        plan = make_plan(job, device, free_bytes)
    except LayoutError as error:
        if job.logged is None or job.logged.job:
            raise
        tokens = job.tokens(device)
        return NoLayoutPlan(job=job, device=device, problems=(), tokens=tokens, free_bytes=free_bytes, fault=str(error))
    if job.logged is None or not job.logged.was_on(device):
        return plan
    return LoggedPlan(**vars(plan))


@lru_cache(maxsize=32)
def _as_logged(start: LoggedStart, device: Device) -> LoggedPlan:
    assert start.job
    plan = plan_with_log(replace(start.job, logged=start, gpu=device), device)
    assert isinstance(plan, LoggedPlan)
    return plan


def _essence(model: Model) -> object:
    """What a preset and the model's own config share."""
    return model.num_experts, model.hidden_size, model.intermediate_size, model.precision, model.num_moe_layers
