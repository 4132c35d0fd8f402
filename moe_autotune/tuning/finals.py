"""The finals: time the best tactics again, interleaved with the default, and decide what really beats it."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from moe_autotune.measure.trial import Trial, WorkerError
from moe_autotune.planning.buckets import ROUTING_SAMPLES
from moe_autotune.tactic import Tactic

LEAST_GAIN = 1.01  # closer than this is a tie
_MOST_FINALISTS = 4
_WITHIN_REACH = 1.1  # of the best screened latency
_MOST_ROUNDS = 8 * ROUTING_SAMPLES
_ENOUGH_US = 400_000  # of timing in one bucket
_MOST_US = 2_000_000


def finalists(latencies_us: Mapping[Tactic, float], default: Tactic) -> list[Tactic]:
    """The challengers that screening cannot tell from the best.

    The leading one always gets in: the default was screened earlier, perhaps while the device ran faster.
    """
    limit_us = _WITHIN_REACH * min(latencies_us.values(), default=0)
    challengers = [tactic for tactic in latencies_us if tactic != default]
    challengers.sort(key=latencies_us.__getitem__)
    followers = challengers[1:_MOST_FINALISTS]
    return challengers[:1] + [tactic for tactic in followers if latencies_us[tactic] <= limit_us]


def interleave(tactics: Sequence[Tactic], sample_us: Callable[[Tactic, int], float]) -> tuple[Trial, ...]:
    """A trial for each tactic, the default first. Each round times them all once, so that drift hits all alike."""
    samples: dict[Tactic, list[float]] = {tactic: [] for tactic in tactics}
    failed: dict[Tactic, Trial] = {}
    for turn in range(_MOST_ROUNDS):
        running = [tactic for tactic in tactics if tactic not in failed]
        if tactics[0] in failed:
            break
        is_between_routings = turn % ROUTING_SAMPLES == 0
        if is_between_routings and _settled([samples[tactic] for tactic in running]):
            break
        # The order changes out of step with the routings, so that no tactic always finds the caches warm.
        first = (turn + turn // ROUTING_SAMPLES) % len(running)
        for tactic in running[first:] + running[:first]:
            try:
                samples[tactic].append(sample_us(tactic, turn))
            except WorkerError as error:
                failed[tactic] = Trial(failure=error.failure, reason=error.reason)
    return tuple(failed.get(tactic) or Trial(samples_us=tuple(samples[tactic])) for tactic in tactics)


def beats(challenger_us: Sequence[float], default_us: Sequence[float]) -> bool:
    """A sign test at two standard deviations over the rounds, so that neither noise nor one stall decides."""
    pairs = zip(challenger_us, default_us, strict=True)
    wins = sum(ours * LEAST_GAIN < theirs for ours, theirs in pairs)
    rounds = len(default_us)
    return wins >= rounds / 2 + math.sqrt(rounds)


def podium(trials: Mapping[Tactic, Trial], default: Trial) -> list[Tactic]:
    """The challengers that beat the default, the best first. Ties go by the parameters, never by the timings."""
    better_us = {}
    for tactic, trial in trials.items():
        if trial.failure or trial.latency_us >= default.latency_us:
            continue
        if beats(trial.samples_us, default.samples_us):
            better_us[tactic] = trial.latency_us
    tied_us = LEAST_GAIN * min(better_us.values(), default=0)

    def rank(tactic: Tactic) -> tuple[float, str]:
        return max(better_us[tactic], tied_us), str(sorted(tactic.params.items()))

    return sorted(better_us, key=rank)


def _settled(samples_us: list[list[float]]) -> bool:
    default_us, *challengers_us = samples_us
    spent_us = sum(map(sum, samples_us))
    if spent_us < _ENOUGH_US:
        return False
    if spent_us > _MOST_US:
        return True
    # In a few rounds one stall can hide a real gain, so a likely winner gets more.
    to_beat_us = statistics.median(default_us) / LEAST_GAIN
    likely = [each for each in challengers_us if statistics.median(each) < to_beat_us]
    return not likely or any(beats(each, default_us) for each in likely)
