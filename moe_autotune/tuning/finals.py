"""The finals: time the best tactics again, interleaved with the default, and decide what really beats it."""

from collections.abc import Callable, Mapping, Sequence

from moe_autotune.core.faster import TIE, Gain, mean_gain, paired_gain
from moe_autotune.core.tactic import Tactic
from moe_autotune.measure.trial import Trial, WorkerError
from moe_autotune.planning.fit.buckets import ROUTING_SAMPLES

MOST_ROUNDS = 8 * ROUTING_SAMPLES
_MOST_FINALISTS = 4
_WITHIN_REACH = 1.1  # of the best screened latency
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


def interleave(
    tactics: Sequence[Tactic], sample_us: Callable[[Tactic, int], float], most_rounds: int = MOST_ROUNDS
) -> tuple[Trial, ...]:
    """A trial for each tactic, the default first. Each round times them all once, so that drift hits all alike."""
    samples: dict[Tactic, list[float]] = {tactic: [] for tactic in tactics}
    failed: dict[Tactic, Trial] = {}
    for turn in range(most_rounds):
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


def podium(trials: Mapping[Tactic, Trial], default: Trial) -> dict[Tactic, Gain]:
    """The challengers that beat the default, the best first. Ties go by the parameters, never by the timings."""
    timed = {tactic: trial for tactic, trial in trials.items() if not trial.failure}
    gains = {tactic: paired_gain(default.samples_us, trial.samples_us) for tactic, trial in timed.items()}
    faster = [tactic for tactic, gain in gains.items() if gain.is_faster()]
    tied_ratio = max((gains[tactic].ratio for tactic in faster), default=0) / TIE

    def rank(tactic: Tactic) -> tuple[float, str]:
        return -min(gains[tactic].ratio, tied_ratio), str(sorted(tactic.params.items()))

    return {tactic: gains[tactic] for tactic in sorted(faster, key=rank)}


def wins_whole_bucket(top: Gain, low_end: Gain) -> bool:
    """A tactic serves every batch in its bucket, so a gain at the top must not be lost at the other end."""
    return not low_end.is_vetoed and mean_gain([top, low_end]).ratio > 1


def _settled(samples_us: list[list[float]]) -> bool:
    default_us, *challengers_us = samples_us
    spent_us = sum(map(sum, samples_us))
    if spent_us < _ENOUGH_US:
        return False
    if spent_us > _MOST_US:
        return True
    # In a few rounds one stall can hide a real gain, so a likely winner gets more.
    gains = [paired_gain(default_us, each) for each in challengers_us]
    likely = [gain for gain in gains if gain.ratio >= TIE]
    return not likely or any(gain.is_faster() for gain in likely)
