"""The advice, as part of a report page."""

from collections.abc import Iterator

from moe_autotune.advice import phrases
from moe_autotune.advice.record import Advice
from moe_autotune.report.page import element, environment_line, table


def advice_parts(advice: Advice) -> Iterator[str]:
    yield element("h2", phrases.heading(advice))
    yield environment_line(advice.measured_with)
    yield element("h3", advice.summary)
    for title, line in reversed(phrases.commands(advice).items()):
        yield element("p", title)
        yield element("pre", line)
    if steps := phrases.step_cells(advice):
        yield table(steps)
    if advice.advised:
        yield element("p", phrases.kv_cache_line(advice.advised))
    yield from (element("p", note) for note in advice.notes)
    yield element("h3", "Every kernel")
    yield table(phrases.kernel_cells(advice))
    reasons = [*phrases.reason_lines(advice, refused=False), *phrases.reason_lines(advice, refused=True)]
    for line in filter(None, [phrases.legend(advice), phrases.class_line(advice), *reasons]):
        yield element("p", line)
