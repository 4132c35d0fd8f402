"""Tunes the run of neighbouring buckets that falls to one device, in rising order."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from moe_autotune.backends.space import Space
from moe_autotune.cache import Winner
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import format_tokens
from moe_autotune.measure.meter import Workload
from moe_autotune.measure.roofline import Roofline, layer_work
from moe_autotune.measure.trial import Failure
from moe_autotune.tuning.bucket_tuner import Bucket, BucketError, BucketTuner, Fault
from moe_autotune.tuning.build_budget import BuildBudget
from moe_autotune.tuning.journal import Journal
from moe_autotune.tuning.journaled_meter import JournaledMeter, MeterError, OutOfTimeError
from moe_autotune.tuning.progress import Progress, Share
from moe_autotune.tuning.pruning import Pruner
from moe_autotune.tuning.settings import Settings
from moe_autotune.workers.cluster import Slot
from moe_autotune.workers.worker import WorkerClosedError

_SEARCH_SHARE = 0.8  # of a bucket's time; the rest is for the finals


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What all of one backend's devices have in common."""

    space: Space
    buckets: tuple[int, ...]
    settings: Settings
    journal: Journal
    cpu_threads: int
    deadline_s: float  # for its searches, on the monotonic clock
    end_s: float  # for every measurement
    progress: Progress
    share: Share

    def ends(self, tokens: int) -> tuple[int, ...]:
        """The smallest and the largest batch that a bucket serves."""
        index = self.buckets.index(tokens)
        smallest = self.buckets[index - 1] + 1 if index else 1
        return tuple(sorted({smallest, tokens}))

    def cost(self, tokens: int) -> float:
        """A bucket's rough share of the time. On a GPU that goes on compiling, and on a CPU on the kernels."""
        fixed_tokens = 16384 if self.space.device.is_gpu else 128
        total = sum(bucket + fixed_tokens for bucket in self.buckets)
        return (tokens + fixed_tokens) / total

    @property
    def opening_share(self) -> float:
        """The part of a bucket's time that goes on its default."""
        return 0.05 if self.space.device.is_gpu else 0.3


class DeviceTuner:
    """After `run`, `winners` covers the first of its buckets, and `stop` says why, if that is not all of them."""

    def __init__(self, assignment: Assignment, slot: Slot, buckets: tuple[int, ...], faults: list[Fault]) -> None:
        self._assignment = assignment
        self.slot = slot
        self._buckets = buckets
        self._lock = threading.Lock()
        self._closed = False
        self._workers = contextlib.ExitStack()
        self._known_faults = faults
        self.faults: list[Fault] = []
        self.winners: list[Winner] = []
        self.stop: BucketError | MeterError | OutOfTimeError | None = None
        self.cut_short: list[int] = []
        self.notes: list[str] = []

    def run(self) -> None:
        """Whenever the buckets must end lower, start again with a smaller arena; the journal keeps what was done."""
        buckets = self._buckets
        while buckets:
            try:
                with self._meter(buckets[-1]) as (meter, pruner):
                    self.winners = self._tune(buckets, meter, pruner)
                return
            except (BucketError, MeterError) as error:
                # The machine may have been repaired since those failures were journaled.
                if isinstance(error, BucketError) and meter.forget_failures(error.tokens):
                    continue
                self.stop = error
                most_tokens = error.tokens - 1 if isinstance(error, BucketError) else 0
                if error.failure is Failure.OUT_OF_MEMORY:  # the arena may be what crowds out a small bucket
                    most_tokens = max(most_tokens, buckets[-1] // 2)
                buckets = tuple(tokens for tokens in buckets if tokens <= most_tokens)

    def close(self) -> None:
        """Interrupt `run`, from another thread."""
        with self._lock:
            self._closed = True
            self._workers.close()

    @contextlib.contextmanager
    def _meter(self, max_tokens: int) -> Iterator[tuple[JournaledMeter, Pruner]]:
        job = self._assignment
        settings = job.settings
        workload = Workload(job.space, max_tokens, settings.routing, settings.seed)
        with self._lock:
            if self._closed:
                raise WorkerClosedError
            meter = JournaledMeter(self.slot, workload, job.journal, settings.trial_limit_s, job.cpu_threads)
            self._workers.callback(meter.close)
            pruner = Pruner(job.space, self.slot, settings)
            self._workers.callback(pruner.close)
        try:
            yield meter, pruner
        finally:
            with self._lock:
                self._workers.close()

    def _tune(self, sizes: tuple[int, ...], meter: JournaledMeter, pruner: Pruner) -> list[Winner]:
        job = self._assignment
        self.faults = list(self._known_faults)
        tuner = BucketTuner(job.space, meter, pruner, job.settings, self.faults)
        self.cut_short = tuner.cut_short
        # Every default comes first, so that a search never uses the time that a later bucket needs to exist.
        buckets = self._open_buckets(sizes, meter, pruner, tuner)
        winners = self._search_buckets(buckets, meter, pruner, tuner)
        roofline = meter.roofline()
        return [self._with_roofline(winner, roofline) for winner in winners]

    def _search_buckets(
        self, buckets: list[Bucket], meter: JournaledMeter, pruner: Pruner, tuner: BucketTuner
    ) -> list[Winner]:
        job = self._assignment
        offered = {bucket.tokens: bucket.candidates for bucket in buckets}
        budget = BuildBudget(job.space, offered, job.settings.max_trials)
        for bucket in buckets:
            budget.spend([bucket.candidates.default], bucket.sizes[0])
        winners = []
        for index, bucket in enumerate(buckets):
            for ahead in buckets[index : index + 2]:
                if time.monotonic() < job.deadline_s and not _begun(ahead, meter):
                    leaders = budget.leaders(ahead.candidates, ahead.tokens)
                    pruner.prepare(leaders, ahead.tokens, later=True)
            with self._step("tuning", bucket.tokens, 1 - job.opening_share):
                deadline_s = self._search_deadline_s(buckets[index:])
                winner = tuner.tune(bucket, budget, deadline_s)
            found = bucket.candidates
            winners.append(replace(winner, tuner_entries=found.tuner_entries, doubt=found.doubt))
        return winners

    def _with_roofline(self, winner: Winner, roofline: Roofline) -> Winner:
        job = self._assignment
        work = layer_work(job.space.problem, job.settings.routing, winner.tokens, job.settings.seed)
        return replace(winner, roofline_us=roofline.latency_us(work))

    def _open_buckets(
        self, sizes: tuple[int, ...], meter: JournaledMeter, pruner: Pruner, tuner: BucketTuner
    ) -> list[Bucket]:
        job = self._assignment
        job.progress.status(f"{job.space.name}: starting on {self.slot.device}")

        def compile_ahead(defaults: Iterable[Tactic]) -> None:
            for tokens, default in zip(sizes, defaults, strict=True):
                if not meter.has_screened(default, tokens):
                    for size in job.ends(tokens):
                        pruner.prepare([default], size)

        if not job.space.engines:  # while the meter is being built; an engine's default is known only after that
            compile_ahead(map(job.space.default, sizes))
        offered = {}
        if not job.space.measures_candidates:  # else the journal may have every answer, and no worker need start
            self.notes = meter.ask("notes")
            offered = {tokens: meter.candidates(tokens) for tokens in sizes}
            compile_ahead(candidates.default for candidates in offered.values())
        buckets = []
        try:
            for tokens in sizes:
                if tokens not in offered:
                    job.progress.status(f"{job.space.name}: starting as the server would at {format_tokens(tokens)}")
                    offered[tokens] = meter.candidates(tokens)
                with self._step("checking the default at", tokens, job.opening_share):
                    buckets.append(tuner.open_bucket(job.ends(tokens), offered[tokens]))
                meter.end_s = job.end_s  # only now, or a worker's start could leave nothing to show for it
        except OutOfTimeError as error:
            self.stop = error
        return buckets

    def _search_deadline_s(self, remaining: list[Bucket]) -> float:
        """For the first of the remaining buckets."""
        job = self._assignment
        costs = [job.cost(bucket.tokens) for bucket in remaining]
        now_s = time.monotonic()
        own_s = (job.deadline_s - now_s) * costs[0] / sum(costs)
        return now_s + _SEARCH_SHARE * own_s

    @contextlib.contextmanager
    def _step(self, doing: str, tokens: int, share: float) -> Iterator[None]:
        job = self._assignment
        job.progress.status(f"{job.space.name}: {doing} {format_tokens(tokens)}")
        trials_before = job.journal.trials_run
        yield
        measured = job.journal.trials_run > trials_before
        job.share.finish_step((doing, tokens), share * job.cost(tokens), measured=measured)


def _begun(bucket: Bucket, meter: JournaledMeter) -> bool:
    """Whether an earlier run searched this bucket, so that compiling for it again would be wasted."""
    default = bucket.candidates.default
    changes = [change for stage in bucket.candidates.stages for change in stage[:2]]
    challengers = {default.changed(change) for change in changes} - {default}
    return any(meter.has_screened(tactic, bucket.tokens) for tactic in challengers)
