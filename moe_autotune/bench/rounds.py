"""Rounds: each starts every side once, and only whole ones are kept."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from moe_autotune.bench.answers import agreement
from moe_autotune.bench.evidence import ServerError
from moe_autotune.bench.record import BASELINE, Result, Subject, Turn
from moe_autotune.bench.verdict import LEAST_ROUNDS
from moe_autotune.core.errors import MoeAutotuneError

TakeTurn = Callable[[int, int], tuple[Turn, Sequence[str]]]  # from a side and a round, with its greedy answers


def order(sides: Sequence[int], round_index: int) -> list[int]:
    """Every other round runs backwards, so that a machine that drifts favours no side."""
    return list(reversed(sides) if round_index % 2 else sides)


def resumed(result: Result) -> Result:
    """Sides that failed are tried again, unless they crashed, or others are left to compare."""
    if len(result.live_sides) > 1:
        return result
    sides = (side if side.has_crashed else replace(side, failure=None) for side in result.sides)
    return replace(result, sides=tuple(sides))


def cold_sides(result: Result) -> set[int]:
    """Those that a run warms up, since their caches begin empty. One round gives no verdict, so it is spared that."""
    has_work = LEAST_ROUNDS <= result.rounds_wanted > len(result.rounds)
    return set(result.live_sides) if has_work else set()


def run_rounds(result: Result, take_turn: TakeTurn, note: Callable[[str], object]) -> Iterator[Result]:
    """The result after each round. Raises `MoeAutotuneError` if the baseline fails, which then clears the others."""
    last_answers: Sequence[str] = ()
    while len(result.rounds) < result.rounds_wanted and len(result.live_sides) > 1:
        round_index, sides = len(result.rounds), list(result.sides)
        turns: list[Turn] = []
        answers: dict[int, Sequence[str]] = {}
        for index in order(result.live_sides, round_index):
            label = sides[index].label
            note(f"Round {round_index + 1} of {result.rounds_wanted}: {label}")
            try:
                turn, answers[index] = take_turn(index, round_index)
                turns.append(turn)
            except ServerError as error:
                if index == BASELINE:
                    raise _no_baseline(result, error) from None
                note(f"With {label}, the server {error.failure}. {error.detail}".strip())
                sides[index] = replace(sides[index], failure=error.failure, has_crashed=error.has_crashed)
        for position, turn in enumerate(turns):
            reference = last_answers if turn.side == BASELINE else answers[BASELINE]
            if reference and answers[turn.side]:
                turns[position] = replace(turn, agreement=agreement(reference, answers[turn.side]))
        last_answers = answers[BASELINE]
        rounds = (*result.rounds, tuple(turns)) if len(turns) > 1 else result.rounds
        result = replace(result, sides=tuple(sides), rounds=rounds)
        yield result


def _no_baseline(result: Result, error: ServerError) -> MoeAutotuneError:
    text = f"The baseline ({result.sides[BASELINE].label}) {error.failure}. {error.detail}".strip()
    if result.subject is Subject.WORKSPACE and error.has_crashed:
        text += "\nIf the server runs only with the bound, keep the bound: there is nothing to set it against."
    return MoeAutotuneError(text)
