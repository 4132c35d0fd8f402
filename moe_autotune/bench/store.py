"""A result's file. Its name follows from all that the timings depend on, so the same command finds it again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_autotune.bench.phrases import summary
from moe_autotune.bench.record import Result
from moe_autotune.bench.verdict import Figure, Judgement, has_interval, judge_all
from moe_autotune.core.errors import InputError
from moe_autotune.core.faster import Gain
from moe_autotune.core.records import from_record, to_record
from moe_autotune.core.stored_format import StoredFormat

SUFFIX = ".bench.json"
FORMAT = StoredFormat("moe-autotune bench", 1, "benchmark", "Run `moe-autotune bench` again, with --fresh.")
_CONCLUSIONS = ("verdict", "summary", "is_made_up", "comparisons")  # for readers; we work them out again


def result_record(result: Result) -> dict[str, Any]:
    """What `--json` prints, and the file holds."""
    return FORMAT.record(_fields(result))


def _fields(result: Result) -> dict[str, Any]:
    judgements = judge_all(result)
    return {
        "verdict": judgements[0].verdict.value if judgements else None,
        "summary": summary(result),
        "is_made_up": result.is_made_up,
        "comparisons": [_comparison(result, each) for each in judgements],
        **to_record(result),
    }


def save_result(result: Result, path: Path) -> None:
    FORMAT.save(path, _fields(result))


def load_result(path: Path) -> Result:
    """Raises `CacheError`, naming the file."""
    with FORMAT.reading(path) as record:
        result = from_record(Result, {key: value for key, value in record.items() if key not in _CONCLUSIONS})
        _check(result)
    return result


def load_results(folder: Path, note: Callable[[str], object]) -> list[Result]:
    """A damaged file costs only itself."""
    results = []
    for path in sorted(folder.glob(f"[!.]*{SUFFIX}")):
        try:
            results.append(load_result(path))
        except InputError as error:
            note(str(error))
    return results


def _check(result: Result) -> None:
    if len(result.sides) < 2 or not result.loads:
        raise InputError("it lacks sides or loads")
    for turn in (turn for each in result.rounds for turn in each):
        if turn.side not in range(len(result.sides)) or len(turn.readings) != len(result.loads):
            raise InputError("a turn does not match its sides and loads")
        values = [value for reading in turn.readings for value in vars(reading).values() if value is not None]
        if not all(1e-9 < value < 1e12 for value in values):
            raise InputError("a reading is out of range")


def _comparison(result: Result, judgement: Judgement) -> dict[str, Any]:
    return {
        "side": judgement.side,
        "label": result.sides[judgement.side].label,
        "verdict": judgement.verdict.value,
        **_gain(judgement.gain),
        "figures": [_figure(result, figure) for figure in judgement.figures],
    }


def _figure(result: Result, figure: Figure) -> dict[str, Any]:
    return {
        "load": result.loads.index(figure.load),
        "metric": figure.metric.key,
        "unit": figure.metric.unit,
        "before": list(figure.before),
        "after": list(figure.after),
        **_gain(figure.gain),
    }


def _gain(gain: Gain | None) -> dict[str, float | None]:
    bounded = gain if gain and has_interval(gain) else None
    return {
        "gain": gain.ratio if gain else None,
        "least_gain": bounded.least if bounded else None,
        "most_gain": bounded.most if bounded else None,
    }
