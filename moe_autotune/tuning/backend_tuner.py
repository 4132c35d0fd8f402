"""Tunes one backend for one problem, sharing its buckets among the devices."""

import contextlib
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from moe_autotune.cache import BackendResult, Rejection, Winner
from moe_autotune.core.buckets import even_pieces
from moe_autotune.core.errors import UnavailableError
from moe_autotune.core.tactic import Tactic
from moe_autotune.core.units import ceil_div, format_tokens
from moe_autotune.measure.trial import Failure
from moe_autotune.planning.fit.buckets import BucketPlan
from moe_autotune.tuning.bucket_tuner import Fault
from moe_autotune.tuning.device_tuner import Assignment, DeviceTuner
from moe_autotune.tuning.journaled_meter import MeterError, OutOfTimeError
from moe_autotune.workers.cluster import Slot

_NOISY = 0.25
_MOST_REJECTIONS = 2000  # keeps an exhaustive search's cache readable; the journal has every failed trial


def tune_backend(assignment: Assignment, plan: BucketPlan, slots: Sequence[Slot]) -> BackendResult:
    """Raises `UnavailableError` if not even the first bucket has a tactic that works."""
    name = assignment.space.name
    known: list[Fault] = []
    while True:
        tuners = _run_on_devices(assignment, slots, known)
        if broken := _broken(tuners):
            assignment.progress.note(f"{name}: going on without {broken.slot.device}, after {broken.stop}")
            slots = [slot for slot in slots if slot is not broken.slot]
            continue
        tuners = _up_to_first_stop(tuners)
        winners = [winner for tuner in tuners for winner in tuner.winners]
        if not winners:
            raise UnavailableError(str(tuners[0].stop))
        faults = list(dict.fromkeys(fault for tuner in tuners for fault in tuner.faults))
        known = _discrediting(faults, known, top_tokens=winners[-1].tokens)
        discredited = {fault.tactic for fault in known}
        if not any(Tactic(name, winner.params) in discredited for winner in winners):
            return _result(assignment, plan, tuners, winners, faults)


def _up_to_first_stop(tuners: list[DeviceTuner]) -> list[DeviceTuner]:
    """The buckets must have no gap."""
    for count, tuner in enumerate(tuners, 1):
        if tuner.stop:
            return tuners[:count]
    return tuners


def _discrediting(faults: list[Fault], known: list[Fault], top_tokens: int) -> list[Fault]:
    """Above the top bucket everything failed, which says more about the size than about a tactic."""
    counted = [fault for fault in faults if fault.tokens <= top_tokens or fault in known]
    return [fault for fault in counted if fault.discredits]


def _run_on_devices(assignment: Assignment, slots: Sequence[Slot], faults: list[Fault]) -> list[DeviceTuner]:
    buckets = assignment.buckets
    most_per_device = ceil_div(len(buckets), len(slots))
    parts = even_pieces(len(buckets), most_per_device)
    tuners = [DeviceTuner(assignment, slot, buckets[part], faults) for slot, part in zip(slots, parts, strict=False)]
    with ThreadPoolExecutor(len(tuners)) as threads, contextlib.ExitStack() as closing:
        for tuner in tuners:
            closing.callback(tuner.close)  # on Ctrl-C, this ends the calls that the threads are waiting in
        runs = [threads.submit(tuner.run) for tuner in tuners]
        for finished in as_completed(runs):
            finished.result()
    return tuners


def _broken(tuners: list[DeviceTuner]) -> DeviceTuner | None:
    """A tuner whose meter failed where another's worked, which points to its device."""
    for index, tuner in enumerate(tuners):
        if isinstance(tuner.stop, MeterError):
            # Running out of memory is only suspicious if larger buckets found room.
            others = tuners[index + 1 :] if tuner.stop.failure is Failure.OUT_OF_MEMORY else tuners
            if any(other.winners for other in others if other is not tuner):
                return tuner
    return None


def _result(
    assignment: Assignment, plan: BucketPlan, tuners: list[DeviceTuner], winners: list[Winner], faults: list[Fault]
) -> BackendResult:
    name = assignment.space.name
    note = assignment.progress.note
    top_tokens = winners[-1].tokens
    limited_by = plan.limited_by
    piece_tokens = plan.piece_tokens
    settings = assignment.settings.described()
    for message in tuners[-1].notes:
        note(f"{name}: {message}")
    stop = tuners[-1].stop
    if isinstance(stop, OutOfTimeError):
        limited_by = "time"
        note(f"{name}: {stop} after {top_tokens:,} of {plan.buckets[-1]:,} tokens. Run again to go on.")
    elif stop:
        limited_by = "memory" if stop.failure is Failure.OUT_OF_MEMORY else "failures"
        piece_tokens = min(piece_tokens, top_tokens)
        note(f"{name}: the cap is lowered from {plan.buckets[-1]:,} to {top_tokens:,} tokens, after {stop}")
    cut_short = {tokens for tuner in tuners for tokens in tuner.cut_short}
    if cut_short and assignment.settings.searches:
        note(f"{name}: time ran out in {len(cut_short)} of {len(winners)} buckets. Run again to search further.")
    noise = statistics.median(winner.spread_us / winner.latency_us for winner in winners)
    if noise > _NOISY:
        note(f"{name}: timings vary by {noise:.0%}. If something else is using the device, tune again with --fresh.")
    for winner in winners:
        if winner.doubt:
            note(f"{name}, at {format_tokens(winner.tokens)}: {winner.doubt}.")
    settings |= assignment.space.conditions()
    if assignment.cpu_threads:
        settings["cpu_threads"] = str(assignment.cpu_threads)
    return BackendResult(
        winners=tuple(winners),
        piece_tokens=piece_tokens,
        limited_by=limited_by,
        settings=settings,
        rejections=_rejections(faults),
    ).with_cut_short(cut_short)


def _rejections(faults: list[Fault]) -> tuple[Rejection, ...]:
    """Real faults first, since the list may be cut."""
    faults = sorted(faults, key=lambda fault: (fault.failure is Failure.PRUNED, fault.tokens))
    kept = faults[:_MOST_REJECTIONS]
    return tuple(Rejection(fault.tokens, fault.tactic.params, f"{fault.failure}: {fault.reason}") for fault in kept)
