"""A result's wording, which the screen, the page and the Markdown share."""

import statistics
from collections.abc import Iterator, Sequence

from moe_autotune.advice.command import shell_line
from moe_autotune.advice.phrases import visible
from moe_autotune.bench.loads import describe_load
from moe_autotune.bench.record import BASELINE, Agreement, Result, Side, Subject
from moe_autotune.bench.verdict import LEAST_ROUNDS, Judgement, Verdict, judge_all
from moe_autotune.core.faster import VETO, Gain

MADE_UP = "These timings are made up: the GPU is a stand-in."
_LEAST_SHARED = 0.25  # of an answer; rounding alone seldom parts two servers so early


def heading(result: Result) -> str:
    return visible(f"{result.engine} serving {result.model} on {result.measured_with.device.name}")


def summary(result: Result) -> str:
    judgements = judge_all(result)
    text = verdict_line(result, judgements[0]) if judgements else "No round has finished yet."
    return f"{text} {MADE_UP}" if result.is_made_up else text


def verdict_line(result: Result, judgement: Judgement) -> str:
    side, rounds = result.sides[judgement.side], len(result.pairs(judgement.side))
    if judgement.gain is None:
        return visible(f"FAILED. With {side.label}, the server {side.failure}.")
    opening = "THE SAME" if judgement.verdict is Verdict.SAME else judgement.verdict.upper()
    opening = opening if rounds >= LEAST_ROUNDS else "NO DIFFERENCE SHOWN"
    text = f"{opening}. With {side.label}, the throughput over all loads is {gain_text(judgement.gain, rounds)}."
    if loss := judgement.loss:
        text += f" {loss.metric.title} at {describe_load(loss.load)} is worse: {gain_text(loss.gain, rounds)}."
    if rounds < LEAST_ROUNDS:
        text += " One round cannot tell a difference from noise."
    elif judgement.verdict is Verdict.SAME and judgement.gain.most / judgement.gain.least > VETO:
        text += " The noise could hide a real difference: raise --rounds, and finished ones are kept."
    return visible(text)


def gain_text(gain: Gain, rounds: int) -> str:
    return f"{gain.ratio:.3f}x" + (f" ({gain.least:.3f} to {gain.most:.3f})" if rounds >= LEAST_ROUNDS else "")


def cells(result: Result, judgement: Judgement) -> list[dict[str, str]]:
    """The table for one side."""
    before, after = (visible(result.sides[side].label) for side in (BASELINE, judgement.side))
    rows = [
        (describe_load(each.load), f"{each.metric.title}, {each.metric.unit}", each.before, each.after, each.gain)
        for each in judgement.figures
    ]
    table = [
        {"Load": load, "Metric": name, before: _spread(old), after: _spread(new), "Gain": gain_text(gain, len(old))}
        for load, name, old, new, gain in rows
    ]
    old_tokens, new_tokens = (_kv_cache_tokens(result, side) for side in (BASELINE, judgement.side))
    if table:
        ratio = statistics.fmean(new_tokens) / statistics.fmean(old_tokens) if old_tokens and new_tokens else None
        spreads = {before: _spread(old_tokens), after: _spread(new_tokens)}
        table.append({"Load": "", "Metric": "KV cache, tokens", **spreads, "Gain": f"{ratio:.3f}x" if ratio else ""})
    return [
        {("Made-up gain" if key == "Gain" and result.is_made_up else key): row[key] for key in row} for row in table
    ]


def legend(result: Result) -> str:
    done, wanted = len(result.rounds), result.rounds_wanted
    rounds = f"{done} of {wanted} rounds" if done < wanted else "1 round" if done == 1 else f"{done} rounds"
    return (
        f"Means of {rounds}, ± half of their range. A gain above 1 is better, and its brackets hold a 95% interval. "
        "A load is so many requests at once, with so many random tokens in and out."
    )


def side_lines(result: Result, judgement: Judgement) -> Iterator[str]:
    """What stands below its table."""
    side = result.sides[judgement.side]
    yield visible(f"{side.label} adds: {change_text(side)}")
    if not judgement.figures:
        return
    yield _proof(result, judgement.side)
    if answers := _answers(result, judgement.side):
        yield answers
    old_tokens, new_tokens = (_kv_cache_tokens(result, each) for each in (BASELINE, judgement.side))
    if old_tokens and new_tokens and judgement.verdict is Verdict.FASTER and judgement.gain:
        kept = statistics.fmean(new_tokens) / statistics.fmean(old_tokens)
        if kept * judgement.gain.ratio < 1:
            yield f"It has {1 - kept:.1%} less KV cache, so a server that fills its cache may lose more than it gains."


def change_text(side: Side) -> str:
    return shell_line([*map("=".join, side.environment.items()), *side.flags])


def notes(result: Result) -> Iterator[str]:
    if any(turn.has_dummy_weights for turn in result.turns(BASELINE)):
        yield "The weights are dummies, so their routing is not real, and no answers were compared."
    yield from map(visible, result.notes)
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


def _spread(values: Sequence[float]) -> str:
    if not values:
        return "not logged"
    mean = statistics.fmean(values)
    digits = 0 if mean >= 1000 else 1 if mean >= 100 else 2
    return f"{mean:,.{digits}f}" + (f" ± {(max(values) - min(values)) / 2:,.{digits}f}" if len(values) > 1 else "")


def _kv_cache_tokens(result: Result, side: int) -> list[int]:
    return [turn.kv_cache_tokens for turn in result.turns(side) if turn.kv_cache_tokens]


def _proof(result: Result, side: int) -> str:
    before, after = result.pairs(side)[-1]
    if before.kernel and after.kernel:
        text = f"By the logs, it ran {after.kernel}, and the baseline {before.kernel}."
    else:
        text = f"By its log, it ran {after.kernel}." if after.kernel else "Its log names no kernel."
    if after.loaded:
        text += f" It acted on {' and '.join(after.loaded)} at every start, and the baseline at none."
    return visible(text)


def _answers(result: Result, side: int) -> str | None:
    def mean_shared(agreements: Sequence[Agreement]) -> float:
        return statistics.fmean(each.shared for each in agreements)

    found, own = ([turn.agreement for turn in result.turns(each) if turn.agreement] for each in (side, BASELINE))
    if not found:
        return None
    text = (
        f"{sum(each.identical for each in found)} of {sum(each.prompts for each in found)} greedy answers were the "
        f"baseline's. On average, they agree for the first {mean_shared(found):.0%} of an answer"
    )
    text += f"; two starts of the baseline agree for {mean_shared(own):.0%}." if own else "."
    if mean_shared(found) < _LEAST_SHARED * (mean_shared(own) if own else 1):
        text += " Rounding seldom parts them so early: CHECK THE MODEL'S QUALITY before you serve with it."
    return text
