"""The report page for a sweep."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from moe_autotune.core.units import format_latency
from moe_autotune.report.latency_chart import Point, latency_chart
from moe_autotune.report.page import element, environment_line, page, rejections_part, table
from moe_autotune.report.phrases import memory_text
from moe_autotune.report.sweep_results import SweepResults, SweepRow

_KEY = (
    "Latency is the median for one layer on the busiest rank. The roofline is the least time at the device's "
    "measured bandwidth and GEMM rate. Sizes above the top bucket were not tuned."
)


def sweep_page(results: SweepResults) -> str:
    groups: dict[str, list[SweepRow]] = defaultdict(list)
    for row in results.rows:
        if row.status == "ok":
            groups[f"{row.model}: {row.layout}, {row.precision}, {row.routing}"].append(row)
    parts = [environment_line(results.environment), element("p", f"{status_counts(results.rows)} {_KEY}")]
    parts += [part for title, rows in groups.items() for part in _group_parts(title, rows)]
    if others := untimed_cells(results.rows):
        parts += [element("h2", "Cases that did not run"), table(others)]
    return page(results.name, parts)


def status_counts(rows: Sequence[SweepRow]) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(row.status for row in rows).items())
    return f"{len(rows):,} cases: {counts}."


def untimed_cells(rows: Sequence[SweepRow]) -> list[dict[str, str]]:
    """The cases without figures, with the sizes that share a reason on one line."""
    sizes: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in rows:
        if row.status != "ok":
            sizes[row.series, row.status, row.reason].append(f"{row.tokens:,}")
    return [
        {"Case": case, "Sizes": " ".join(tokens), "Status": status, "Reason": reason}
        for (case, status, reason), tokens in sizes.items()
    ]


def timed_cells(row: SweepRow) -> dict[str, str]:
    latency_us = row.latency_us or 0.0
    pieces = f", {row.pieces} pieces" if (row.pieces or 1) > 1 else ""
    return {
        "Tokens": f"{row.tokens:,}",
        "Bucket": f"{row.bucket:,}{' (top)' if row.position == 'above' else ''}{pieces}",
        "Winner": row.tactic,
        "Latency": format_latency(latency_us),
        "Spread": f"{(row.spread_us or 0) / latency_us:.1%}",
        "Gain": f"{row.gain:.2f}x",
        "TFLOP/s": f"{row.tflop_per_s:.3g}",
        "GB/s": f"{row.gb_per_s:,.0f}",
        "Over roofline": f"{row.over_roofline:.2f}x",
        "Workspace": memory_text(row.estimated_bytes),
        "Measured": memory_text(row.measured_bytes),
    }


def _group_parts(title: str, rows: list[SweepRow]) -> Iterator[str]:
    backends = defaultdict(list)
    for row in rows:
        backends[row.backend].append(row)
    points = {
        name: [Point(r.tokens, r.latency_us or 0, r.default_latency_us or 0, r.roofline_us) for r in own]
        for name, own in backends.items()
    }
    yield element("h2", title)
    yield latency_chart(points, cap=max((row.bucket or 0 for row in rows if row.position == "above"), default=None))
    for name, own in backends.items():
        yield element("h3", name)
        yield table([timed_cells(row) for row in own])
        yield rejections_part([each for row in {row.bucket: row for row in own}.values() for each in row.rejections])
