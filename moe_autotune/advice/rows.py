"""From timings and plans to the rows of the advice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from moe_autotune.advice.contenders import Contender
from moe_autotune.advice.judging import cache_objection, judge, overall
from moe_autotune.advice.record import Row, Size, Status, Timing
from moe_autotune.cache import BackendResult
from moe_autotune.core.buckets import DEFAULT_TUNE_MAX_NUM_TOKENS
from moe_autotune.core.device import Device
from moe_autotune.core.faster import Gain
from moe_autotune.core.tactic import Params
from moe_autotune.core.units import format_tokens
from moe_autotune.core.variables import CACHE_VARIABLE
from moe_autotune.engines.layer.space import CLASS
from moe_autotune.planning.choice.switching import objection_to_switch
from moe_autotune.planning.fit.verdict import Verdict
from moe_autotune.planning.job import Job
from moe_autotune.planning.plan import ServerPlan, make_plan
from moe_autotune.server.kernel import Kernel
from moe_autotune.tuning.duel import Duel
from moe_autotune.tuning.journaled_meter import OutOfTimeError
from moe_autotune.tuning.layer_setup import server_setup


class RowMaker:
    def __init__(
        self, job: Job, device: Device, sizes: Sequence[Size], baseline: BackendResult | None, *, allows_varying: bool
    ) -> None:
        self._allows_varying = allows_varying
        self._job = job
        self._device = device
        self._sizes = sizes
        self._deciding = [size for size in sizes if size.matters]
        self._baseline = baseline
        winners = baseline.winners if baseline else ()
        self._baseline_us = {winner.tokens: winner.default_latency_us for winner in winners}

    def baseline(self, kernel: str, beside: Row | None) -> Row:
        """With its times from the duel against that row, if one is given."""
        assert self._baseline is not None
        own_us = self._baseline_us
        if beside:
            own_us = {timing.tokens: timing.baseline_layer_us or 0.0 for timing in beside.timings}
        row = Row(
            label=kernel,
            kernel=kernel,
            status=Status.BASELINE,
            classes=_classes(winner.default_params for winner in self._baseline.winners),
            is_retimed=beside is not None,
            timings=self._timings(own_us, {}),
        )
        return self._with_plan(row, self._plan_before)

    def first_pass(self, contender: Contender) -> Row:
        """From its own worker's times, which were taken long before or after the baseline's."""
        result = contender.first_pass
        assert result is not None
        own_us = {winner.tokens: winner.latency_us for winner in result.winners}
        row = replace(
            self._row(contender, Status.TIMED),
            classes=_classes(winner.params for winner in result.winners),
            timings=self._timings(own_us, self._baseline_us),
        )
        if result.limited_by == "time":
            return replace(row, status=Status.NOT_TIMED, reason=str(OutOfTimeError()))
        if result.limited_by == "failures" or any(size.tokens not in own_us for size in self._sizes):
            return replace(row, status=Status.BARRED, reason=f"it did not run above {result.buckets[-1]:,} tokens")
        if not self._baseline:
            return row
        gains = {size.tokens: Gain(self._baseline_us[size.tokens], own_us[size.tokens]) for size in self._sizes}
        return replace(row, status=Status.SLOWER, gain=overall(gains, self._deciding).ratio)

    def retimed(self, contender: Contender, duel: Duel) -> Row:
        own_us = {tokens: round(gain.challenger_us, 4) for tokens, gain in duel.gains.items()}
        baseline_us = {tokens: round(gain.baseline_us, 4) for tokens, gain in duel.gains.items()}
        status, reason = judge(duel.gains, self._deciding)
        row = replace(
            self._row(contender, status),
            reason=reason,
            classes=_classes(tactic.params for tactic in duel.tactics),
            is_retimed=True,
            gain=overall(duel.gains, self._deciding).ratio,
            timings=self._timings(own_us, baseline_us),
        )
        if status is not Status.FASTER:
            return row
        if objection := self._objection(contender, duel):
            return replace(row, status=Status.BARRED, reason=objection)
        if objection := cache_objection(row):
            return replace(row, status=Status.MIXED, reason=objection)
        return row

    def not_timed(self, contender: Contender, reason: str) -> Row:
        return replace(self._row(contender, Status.NOT_TIMED), reason=reason)

    def _row(self, contender: Contender, status: Status) -> Row:
        row = Row(
            label=contender.label,
            kernel=contender.kernel.name,
            backend=contender.backend,
            status=status,
            environment=contender.change.variables,
            flags=contender.change.flag_words,
        )
        return self._with_plan(row, self._plan(contender.job))

    def _objection(self, contender: Contender, duel: Duel) -> str | None:
        """What the layer's time does not show."""
        changed = contender.job
        if reason := objection_to_switch(self._job, changed, self._device, allows_varying=self._allows_varying):
            return reason
        if duel.newly_varying and not self._allows_varying:
            return (
                f"at {format_tokens(duel.newly_varying[0])} its output differs from run to run, and the baseline's "
                "does not. To accept that, tune again with --allow-varying"
            )
        before, after = self._plan_before, self._plan(changed)
        order = list(Verdict)
        if order.index(after.verdict) > order.index(before.verdict):
            worst = next(each.text for each in after.reasons if each.verdict is after.verdict)
            return f"its plan is {after.verdict}, where the baseline's is {before.verdict}. {worst}"
        ours, theirs = (server_setup(job, self._device).all2all for job in (changed, self._job))
        if ours != theirs:
            return (
                f"naming a kernel makes the engine send tokens with {ours} in place of {theirs}, which is not timed. "
                "Give --all2all-backend, so that it is the same for every kernel, and tune again"
            )
        is_remedy = before.verdict is Verdict.DOES_NOT_FIT and after.verdict is not Verdict.DOES_NOT_FIT
        if not is_remedy and (top_tokens := self._sizes[-1].tokens) < self._tokens_to_compare(contender):
            return (
                f"it was compared only up to {format_tokens(top_tokens)}, and may be slower on this server's larger "
                "batches. Tune again with a higher --tune-max-num-tokens, or more memory"
            )
        return None

    def _tokens_to_compare(self, contender: Contender) -> int:
        """How far the comparison must reach, for a change that also alters the batches above it."""
        job = self._job
        usual_tokens = min(job.tokens(self._device).serving, DEFAULT_TUNE_MAX_NUM_TOKENS)
        # The plugin keeps FlashInfer's tuner out, and gives every larger batch the top bucket's tactic.
        if CACHE_VARIABLE in contender.change.variables:
            return usual_tokens
        own = job.kernel(self._device)
        if isinstance(own, Kernel) and own.name == contender.kernel.name:  # larger batches keep the engine's choice
            return 0
        return min(usual_tokens, job.tune_max_num_tokens or usual_tokens)  # users choose a cap, not a lack of memory

    @cached_property
    def _plan_before(self) -> ServerPlan:
        return self._plan(self._job)

    def _plan(self, job: Job) -> ServerPlan:
        """For the whole server on an idle GPU. A memory budget only limits the tuning."""
        return make_plan(replace(job, memory_budget_bytes=None), self._device)

    def _with_plan(self, row: Row, plan: ServerPlan) -> Row:
        before, after = self._plan_before.memory, plan.memory
        return replace(
            row,
            verdict=plan.verdict.value,
            kv_cache_tokens=after.kv_cache_tokens,
            kv_cache_change_tokens=_change(before.kv_cache_tokens, after.kv_cache_tokens),
            kv_cache_change_bytes=_change(before.kv_cache_bytes, after.kv_cache_bytes),
            kv_cache_loss=_loss(before.kv_cache_bytes, after.kv_cache_bytes),
        )

    def _timings(self, own_us: Mapping[int, float], baseline_us: Mapping[int, float]) -> tuple[Timing, ...]:
        timings = []
        for size in self._sizes:
            if layer_us := own_us.get(size.tokens):
                other_us = baseline_us.get(size.tokens)
                timing = Timing(
                    tokens=size.tokens,
                    phase=size.phase,
                    layer_us=layer_us,
                    step_us=round(layer_us * self._job.model.num_moe_layers, 4),
                    baseline_layer_us=other_us,
                    gain=other_us and other_us / layer_us,
                )
                timings.append(timing)
        return tuple(timings)


def _classes(tactics: Iterable[Params]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(params[CLASS]) for params in tactics))


def _change(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


def _loss(before: int | None, after: int | None) -> float:
    return 1 - max(after, 0) / before if before and after is not None and max(after, 0) < before else 0.0
