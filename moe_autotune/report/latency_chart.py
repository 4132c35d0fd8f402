"""Latency against tokens, as inline SVG, so that a report needs no plotting package."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from moe_autotune.backends import every_backend
from moe_autotune.core.units import format_latency

_WIDTH, _HEIGHT = 880, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 660, 20, 334


class Point(NamedTuple):
    tokens: int
    latency_us: float
    default_us: float
    roofline_us: float | None


@dataclass(frozen=True)
class Axis:
    """A logarithmic scale."""

    low: float
    high: float
    start_px: float
    end_px: float

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start_px + share * (self.end_px - self.start_px), 1)


def latency_chart(backends: Mapping[str, Sequence[Point]], cap: int | None = None) -> str:
    """Each backend, tuned and default, over the lowest roofline. `cap` is marked if sizes go past it."""
    curves = list(_curves(backends))
    sizes = [tokens for *_, points in curves for tokens in points]
    latencies_us = [latency_us for *_, points in curves for latency_us in points.values()]
    x = Axis(min(sizes) / 1.15, max(sizes) * 1.15, _LEFT, _RIGHT)
    y = Axis(min(latencies_us) / 1.3, max(latencies_us) * 1.3, _BOTTOM, _TOP)
    parts = [*_grid(x, y)]
    if cap and min(sizes) <= cap < max(sizes):
        parts.append(f'<path class="cap" d="M{x(cap)} {_TOP}V{_BOTTOM}"/>{svg_text(x(cap), _TOP - 6, "top bucket")}')
    for index, (label, style, points) in enumerate(curves):
        path = "M" + "L".join(f"{x(tokens)} {y(latency_us)}" for tokens, latency_us in points.items())
        dots = "".join(
            f'<circle cx="{x(n)}" cy="{y(us)}" r="3">'
            f"<title>{escape(label)}, {n:,} tokens: {format_latency(us)}</title></circle>"
            for n, us in points.items()
        )
        key_y = _TOP + 10 + 20 * index
        key = f'<path class="curve" d="M{_RIGHT + 16} {key_y}h28"/>{svg_text(_RIGHT + 52, key_y + 4, label, "start")}'
        parts.append(f'<g class="{style}"><path class="curve" d="{path}"/>{dots}{key}</g>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Latency against tokens">'
    return '<div class="scroll">' + "\n".join([opening, *parts, "</svg></div>"])


def _curves(backends: Mapping[str, Sequence[Point]]) -> Iterator[tuple[str, str, dict[int, float]]]:
    roofline_us: dict[int, float] = {}
    for name, points in backends.items():
        colour = f"c{every_backend().index(name) % 5}"
        yield f"{name}, tuned", colour, {point.tokens: point.latency_us for point in points}
        yield f"{name}, default", f"{colour} default", {point.tokens: point.default_us for point in points}
        for point in points:
            if point.roofline_us and point.roofline_us > 0:
                roofline_us[point.tokens] = min(point.roofline_us, roofline_us.get(point.tokens, math.inf))
    if roofline_us:
        yield "roofline", "roofline", dict(sorted(roofline_us.items()))


def _grid(x: Axis, y: Axis) -> Iterator[str]:
    powers = range(math.ceil(math.log2(x.low)), math.floor(math.log2(x.high)) + 1)
    for tokens in [2**power for power in powers[:: len(powers) // 12 + 1]] or [round(math.sqrt(x.low * x.high))]:
        yield f'<path class="grid" d="M{x(tokens)} {_TOP}V{_BOTTOM}"/>'
        yield svg_text(x(tokens), _BOTTOM + 17, f"{tokens:,}")
    decades = range(math.floor(math.log10(y.low)), math.ceil(math.log10(y.high)))
    steps = range(1, 10) if y.high < 5 * y.low else (1, 2, 5) if len(decades) <= 4 else (1,)
    for latency_us in (step * 10.0**decade for decade in decades for step in steps):
        if y.low <= latency_us <= y.high:
            label = f"{latency_us / 1000:g} ms" if latency_us >= 1000 else f"{latency_us:g} µs"
            yield f'<path class="grid" d="M{_LEFT} {y(latency_us)}H{_RIGHT}"/>'
            yield svg_text(_LEFT - 8, y(latency_us) + 4, label, "end")
    yield svg_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "tokens")


def svg_text(x_px: float, y_px: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x_px}" y="{y_px:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
