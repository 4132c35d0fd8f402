"""The report page for caches."""

from collections.abc import Iterable, Iterator, Sequence

from moe_autotune.cache import TacticCache
from moe_autotune.report.latency_chart import Point, latency_chart
from moe_autotune.report.page import element, environment_line, page, rejections_part, table
from moe_autotune.report.phrases import result_heading, result_notes, winner_cells
from moe_autotune.report.standing import Standings, standing_lines


def cache_page(caches: Sequence[tuple[TacticCache, Standings]], first_parts: Iterable[str]) -> str:
    """`first_parts` are HTML already."""
    cache_parts = (part for each in caches for part in _cache_parts(*each))
    return page("Tuned MoE tactics", [*first_parts, *cache_parts])


def _cache_parts(cache: TacticCache, standings: Standings) -> Iterator[str]:
    yield element("h2", str(cache.problem))
    yield environment_line(cache.environment)
    yield from (element("p", line) for line in standing_lines(standings))
    yield latency_chart(
        {
            name: [Point(w.tokens, w.latency_us, w.default_latency_us, w.roofline_us) for w in result.winners]
            for name, result in cache.backends.items()
        }
    )
    for name, result in cache.backends.items():
        yield element("h3", result_heading(cache, name))
        yield from (element("p", line) for line in result_notes(name, result))
        yield table([winner_cells(winner) for winner in result.winners])
        yield rejections_part(result.rejections)
