"""Ranked layouts as tables, and as the object that `layouts --json` prints."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from moe_autotune.core.records import to_record
from moe_autotune.core.units import format_bytes, format_tokens
from moe_autotune.planning.what_if.layouts import RANKING, PlannedLayout
from moe_autotune.planning.what_if.remedies import round_tokens
from moe_autotune.planning.what_if.sizing import Sizing
from moe_autotune.report.phrases import VERDICT_COLOURS, VERDICT_WORDS, table_lines
from moe_autotune.report.plan_record import reason_records

_MOST_ROWS, _LEAST_ROWS = 16, 3  # of all tables together, and of each
_WIDTH = 110
_HEADINGS = ("Flags", "Verdict", "Kernel", "Servers", "Weights per GPU", "KV cache tokens", "Requests")
_MEMORY_ALONE = (
    "This judges memory alone: a layout that holds the requests may serve them slowly. To model throughput and "
    "latency, see NVIDIA's AIConfigurator (github.com/ai-dynamo/aiconfigurator)."
)


def layouts_record(sizings: Sequence[Sizing]) -> dict[str, Any]:
    record = {
        "layouts": [_layout_record(layout) for sizing in sizings for layout in sizing.layouts],
        "gpus": [{**_layout_record(sizing.best), "is_enough": sizing.is_enough} for sizing in sizings],
        "ranked_by": RANKING,
        "fewer_gpus": sizings[0].fewer and _layout_record(sizings[0].fewer),
    }
    return to_record(record)


def _layout_record(layout: PlannedLayout) -> dict[str, Any]:
    plan = layout.plan
    return {
        "flags": layout.flags,
        "gpu": plan.device.name,
        "num_gpus": layout.num_gpus,
        "num_servers": layout.num_servers,
        "verdict": plan.verdict,
        "kernel": plan.kernel.name if plan.kernel else None,
        "kv_cache_tokens": layout.kv_cache_tokens,
        "concurrency": layout.concurrency,
        "weights_bytes": plan.memory.weights_bytes,
        "reasons": reason_records(plan),
    }


def layouts_screen(sizings: Sequence[Sizing]) -> str:
    most_rows = max(_MOST_ROWS // len(sizings), _LEAST_ROWS)
    blocks = []
    for sizing in sizings:
        blocks.append(click.style(_wrapped([_heading(sizing)]), bold=True))
        rows = [_HEADINGS, *map(_cells, sizing.layouts[:most_rows])]
        blocks.append("\n".join(table_lines(rows, num_words=3, gap="  ")))
        blocks.append(_wrapped(_remarks(sizing, most_rows)))
    blocks.append(_wrapped(_footer(sizings[0])))
    return "\n\n".join(filter(None, blocks))


def _wrapped(paragraphs: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in paragraphs)


def _heading(sizing: Sizing) -> str:
    best = sizing.best
    job = best.plan.job
    served = f"{job.model.name} with {job.engine.title} {job.deployment.release.version}"
    gpus = f"{best.num_gpus} x {best.plan.device.name}"
    if sizing.is_searched and not sizing.is_enough:
        return f"{served} is sure to start in no layout of up to {gpus}"
    if not sizing.concurrency:
        return f"{served} needs {gpus}" if sizing.is_searched else f"{served} on {gpus}"
    requests = f"{sizing.concurrency:,} requests of {format_tokens(best.plan.memory.limits.length or 0)}"
    if sizing.is_searched:
        return f"{served} needs {gpus} for {requests}"
    return f"{served} on {gpus} {'holds' if sizing.is_enough else 'does not hold'} {requests}"


def _remarks(sizing: Sizing, most_rows: int) -> Iterator[str]:
    plan = sizing.best.plan
    if len(sizing.layouts) > most_rows:
        yield f"{len(sizing.layouts) - most_rows} more are in --json."
    if fewer := sizing.fewer:
        yield f"It also fits on {fewer.num_gpus}, with {fewer.flags}, so these GPUs could run separate servers."
    yield from dict.fromkeys(reason.text for reason in plan.reasons if reason.is_gap)
    for text in plan.refusals:
        yield f"{plan.job.engine.title} refuses even the first layout. {text}"


def _footer(sizing: Sizing) -> Iterator[str]:
    length = sizing.best.plan.memory.limits.length
    if length:
        flag = sizing.best.plan.job.engine.flags.spelling("max_model_len")
        yield f"Requests are those of {format_tokens(length)} ({flag}) that all the servers run at once."
    yield f"Ranked {RANKING}."
    yield _MEMORY_ALONE
    yield "For a layout's memory and remedies, add its flags to `moe-autotune plan`."


def _cells(layout: PlannedLayout) -> tuple[str, ...]:
    plan, tokens = layout.plan, layout.kv_cache_tokens
    verdict = VERDICT_WORDS[plan.verdict]
    if cause := next((reason for reason in plan.reasons if reason.verdict is plan.verdict), None):
        verdict += f" ({cause.kind.replace('kv_cache', 'KV cache')})"
    weights_bytes = plan.memory.weights_bytes
    return (
        layout.flags,
        click.style(verdict, fg=VERDICT_COLOURS[plan.verdict]),
        plan.kernel.name if plan.kernel else "-",
        str(layout.num_servers),
        format_bytes(weights_bytes) if weights_bytes else "-",
        f"{round_tokens(tokens):,}" if tokens else "-",
        "-" if layout.concurrency is None else f"{layout.concurrency:,}",
    )
