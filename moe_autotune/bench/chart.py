"""Each figure's gain, with its interval and its rounds, as inline SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from moe_autotune.bench.loads import describe_load
from moe_autotune.bench.verdict import METRICS, Figure, has_interval
from moe_autotune.report.latency_chart import Axis, svg_text

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 880, 400, 860, 30, 22
_LEAST_REACH = 1.03  # of the axis, on each side of 1
_STEPS = (0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0)


def gain_chart(figures: Sequence[Figure], caption: str) -> str:
    reach = _reach(figures)
    x = Axis(1 / reach, reach, _LEFT, _RIGHT)
    bottom = _TOP + _ROW * len(figures)
    parts = [svg_text(_LEFT, 14, "worse", "start"), svg_text(_RIGHT, 14, "better", "end"), *_grid(x, bottom)]
    for index, figure in enumerate(figures):
        y = _TOP + _ROW * (index + 0.5)
        if figure.metric is METRICS[0]:
            parts.append(f'<path class="grid" d="M0 {y - _ROW / 2}H{_RIGHT}"/>')
            parts.append(svg_text(0, y + 4, describe_load(figure.load), "start"))
        parts.append(svg_text(_LEFT - 12, y + 4, figure.metric.title, "end"))
        parts.append(f'<g class="c{METRICS.index(figure.metric)}">{"".join(_marks(figure, x, y))}</g>')
    parts.append(svg_text(_RIGHT, bottom + 38, caption, "end"))
    opening = f'<svg viewBox="0 0 {_WIDTH} {bottom + 46}" role="img" aria-label="{escape(caption)}">'
    return '<div class="scroll">' + "\n".join([opening, *parts, "</svg></div>"])


def _reach(figures: Sequence[Figure]) -> float:
    """Every round is shown. An interval may run off the edge, or one noisy row would flatten the rest."""
    furthest = max(abs(math.log(ratio)) for figure in figures for ratio in figure.ratios)
    return max(math.exp(1.4 * furthest), _LEAST_REACH)


def _marks(figure: Figure, x: Axis, y: float) -> Iterator[str]:
    gain = figure.gain
    if has_interval(gain):
        yield f'<path class="curve" d="M{x(max(gain.least, x.low))} {y}H{x(min(gain.most, x.high))}"/>'
    yield from (f'<circle cx="{x(ratio)}" cy="{y}" r="3" opacity="0.45"/>' for ratio in figure.ratios)
    yield f'<path class="curve" d="M{x(gain.ratio)} {y - 7}v14"><title>{gain.ratio:.3f}x</title></path>'


def _grid(x: Axis, bottom: float) -> Iterator[str]:
    step = next((each for each in _STEPS if (x.high - 1) / each < 4), math.ceil(x.high / 4))
    above = [1 + step * count for count in range(1, int((x.high - 1) / step) + 1)]
    for ratio in (1, *above, *(1 / each for each in above)):
        yield f'<path class="{"cap" if ratio == 1 else "grid"}" d="M{x(ratio)} {_TOP - 8}V{bottom}"/>'
        yield svg_text(x(ratio), bottom + 16, f"{ratio:.2f}x")
