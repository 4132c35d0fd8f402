"""A result's wording, which the screen, the page and the Markdown share."""

import statistics
from collections.abc import Iterator, Sequence

from moe_autotune.advice.command import shell_line
from moe_autotune.bench.loads import describe_load
from moe_autotune.bench.record import BASELINE, Result, Subject
from moe_autotune.bench.verdict import Judgement, Verdict, has_interval, judge_all
from moe_autotune.core.faster import VETO, Gain
from moe_autotune.core.units import counted

MADE_UP = "These timings are made up: the GPU is a stand-in."
_LEAST_SHARED = 0.25  # of an answer; rounding alone seldom parts two servers so early


def heading(result: Result) -> str:
    return f"{result.engine} serving {result.model} on {result.measured_with.device.name}"


def summary(result: Result) -> str:
    judgements = judge_all(result)
    text = verdict_line(result, judgements[0]) if judgements else "No round has finished yet."
    return f"{text} {MADE_UP}" if result.is_made_up else text


def verdict_line(result: Result, judgement: Judgement) -> str:
    side, gain = result.sides[judgement.side], judgement.gain
    if gain is None:
        return f"FAILED. With {side.label}, the server {side.failure}."
    text = f"With {side.label}, the throughput over all loads is {_gain_text(gain)}."
    if loss := judgement.loss:
        text += f" {loss.metric.title} at {describe_load(loss.load)} is worse: {_gain_text(loss.gain)}."
    if not has_interval(gain):
        return f"NO DIFFERENCE SHOWN. {text} One round cannot tell a difference from noise."
    if judgement.verdict is not Verdict.SAME:
        return f"{judgement.verdict.upper()}. {text}"
    if gain.most / gain.least > VETO:
        text += " The noise could hide a real difference: raise --rounds, and finished ones are kept."
    return f"THE SAME. {text}"


def cells(result: Result, judgement: Judgement) -> list[dict[str, str]]:
    """The table for a side that has figures."""
    labels = result.sides[BASELINE].label, result.sides[judgement.side].label
    headings = "Load", "Metric", *labels, "Made-up gain" if result.is_made_up else "Gain"
    rows = []
    for figure in judgement.figures:
        subject = describe_load(figure.load), f"{figure.metric.title}, {figure.metric.unit}"
        rows.append((*subject, _spread(figure.before), _spread(figure.after), _gain_text(figure.gain)))
    before, after = (_spread(_kv_cache_tokens(result, side)) for side in (BASELINE, judgement.side))
    ratio = _kv_cache_ratio(result, judgement.side)
    rows.append(("", "KV cache, tokens", before, after, f"{ratio:.3f}x" if ratio else ""))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def legend(result: Result) -> str:
    done, wanted = len(result.rounds), result.rounds_wanted
    rounds = f"{done} of {wanted} rounds" if done < wanted else counted(done, "round")
    return (
        f"Means of {rounds}, ± half of their range. A gain above 1 is better, and its brackets hold a 95% interval. "
        "A load is so many requests at once, with so many random tokens in and out."
    )


def side_lines(result: Result, judgement: Judgement) -> Iterator[str]:
    """What stands below its table."""
    side = result.sides[judgement.side]
    words = [*map("=".join, side.environment.items()), *side.flags]
    yield f"{side.label} adds: {shell_line(words)}"
    if not judgement.figures:
        return
    yield _proof(result, judgement.side)
    if answers := _answers(result, judgement.side):
        yield answers
    kept = _kv_cache_ratio(result, judgement.side)
    if kept and judgement.verdict is Verdict.FASTER and judgement.gain and kept * judgement.gain.ratio < 1:
        yield f"It has {1 - kept:.1%} less KV cache, so a server that fills its cache may lose more than it gains."


def notes(result: Result) -> Iterator[str]:
    if any(turn.has_dummy_weights for turn in result.turns(BASELINE)):
        yield "The weights are dummies, so their routing is not real, and no answers were compared."
    yield from result.notes
    if withdrawal_reason(result):
        yield "The advice is withdrawn: keep your own command. Tune again for the next best, if there is one."


def withdrawal_reason(result: Result) -> str | None:
    """To follow "the whole server", if the result speaks against its advice."""
    for judgement in judge_all(result) if result.subject is Subject.ADVICE else ():
        side, loss = result.sides[judgement.side], judgement.loss
        if side.has_crashed:
            return side.failure
        if judgement.verdict is Verdict.SLOWER and judgement.gain:
            figure = f"{judgement.gain.ratio:.3f}x the throughput"
            if loss:
                figure = f"{loss.metric.title.lower()} {loss.gain.ratio:.3f}x at {describe_load(loss.load)}"
            return f"was slower ({figure}{', in made-up timings' if result.is_made_up else ''})"
    return None


def _gain_text(gain: Gain) -> str:
    return f"{gain.ratio:.3f}x" + (f" ({gain.least:.3f} to {gain.most:.3f})" if has_interval(gain) else "")


def _spread(values: Sequence[float]) -> str:
    if not values:
        return "not logged"
    mean = statistics.fmean(values)
    digits = 0 if mean >= 1000 else 1 if mean >= 100 else 2
    return f"{mean:,.{digits}f}" + (f" ± {(max(values) - min(values)) / 2:,.{digits}f}" if len(values) > 1 else "")


def _kv_cache_tokens(result: Result, side: int) -> list[int]:
    return [turn.kv_cache_tokens for turn in result.turns(side) if turn.kv_cache_tokens]


def _kv_cache_ratio(result: Result, side: int) -> float | None:
    before, after = _kv_cache_tokens(result, BASELINE), _kv_cache_tokens(result, side)
    return statistics.fmean(after) / statistics.fmean(before) if before and after else None


def _proof(result: Result, side: int) -> str:
    before, after = result.pairs(side)[-1]
    if before.kernel and after.kernel:
        text = f"By the logs, it ran {after.kernel}, and the baseline {before.kernel}."
    else:
        text = f"By its log, it ran {after.kernel}." if after.kernel else "Its log names no kernel."
    if after.loaded:
        text += f" It acted on {' and '.join(after.loaded)} at every start, and the baseline at none."
    return text


def _answers(result: Result, side: int) -> str | None:
    found, own = ([turn.agreement for turn in result.turns(each) if turn.agreement] for each in (side, BASELINE))
    if not found:
        return None
    shared = statistics.fmean(each.shared for each in found)
    own_shared = statistics.fmean(each.shared for each in own) if own else 1
    text = (
        f"{sum(each.identical for each in found)} of {sum(each.prompts for each in found)} greedy answers were the "
        f"baseline's. On average, they agree for the first {shared:.0%} of an answer"
    )
    text += f"; two starts of the baseline agree for {own_shared:.0%}." if own else "."
    if shared < _LEAST_SHARED * own_shared:
        text += " Rounding seldom parts them so early: CHECK THE MODEL'S QUALITY before you serve with it."
    return text
