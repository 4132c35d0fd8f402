"""What a comparison leaves undone, for lack of time or of a tuner. The advice claims no more than was tried."""

from collections.abc import Iterator

from moe_autotune.advice.lineup import Lineup
from moe_autotune.core.units import format_duration, format_tokens
from moe_autotune.tuning.settings import Settings
from moe_autotune.tuning.tasks import Tasks
from moe_autotune.tuning.tuner import Outcome

_WORKER_S = 30.0  # a rough allowance to import an engine, build its layer and check each bucket once
_LEAST_DUEL_SHARE = 0.25  # of a time budget


def duel_allowance_s(lineup: Lineup, settings: Settings) -> float:
    """The part of a time budget that no search may use."""
    return max(_duel_workers(lineup) * _WORKER_S, _LEAST_DUEL_SHARE * (settings.time_budget_s or 0))


def budget_warning(lineup: Lineup, tasks: Tasks, settings: Settings) -> str | None:
    workers = len(lineup.first_tasks) + len(tasks.tasks) + _duel_workers(lineup)
    least_s = workers * _WORKER_S
    if not settings.time_budget_s or settings.time_budget_s >= least_s:
        return None
    return (
        f"Warning: {format_duration(settings.time_budget_s)} is probably too short for a comparison, so there may be "
        f"no advice. Starting its {workers} workers takes about {format_duration(least_s)}, before any search. "
        "Raise --time-budget. Finished timings are reused."
    )


def unfinished_searches(outcome: Outcome) -> Iterator[str]:
    """A phrase for each, to follow "This comparison was cut short:"."""
    for space in outcome.results:
        result = outcome.stored(space)
        if result.limited_by == "time":
            yield f"{space.name} was not timed above {format_tokens(result.buckets[-1])}"
        elif result.cut_short:
            yield f"{space.name}'s search is unfinished in {len(result.cut_short)} of {len(result.buckets)} buckets"
    yield from (f"{space.name} was not reached" for space in outcome.unreached)


def skipped_tuners(lineup: Lineup, tasks: Tasks, outcome: Outcome) -> dict[str, str]:
    """Our backends that might have made an accepted kernel faster, and why each did not run."""
    wanted = {entrant.kernel.backend for entrant in lineup.entrants}
    skipped = {name: reason for name, reason in tasks.skipped.items() if name in wanted}
    for space in (task.space for task in tasks.tasks):
        if space in outcome.dropped and space not in outcome.unreached:
            skipped[space.name] = outcome.dropped[space]
    return skipped


def _duel_workers(lineup: Lineup) -> int:
    """The baseline's, one for that kernel tuned, and one for each other kernel."""
    return 2 + len(lineup.others)
