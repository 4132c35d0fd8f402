"""The parts of a self-contained HTML page. Each escapes the text that it is given."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from moe_autotune.cache import Rejection
from moe_autotune.core.environment import Environment
from moe_autotune.report.phrases import WORD_COLUMNS, params_text


def page(title: str, parts: Iterable[str]) -> str:
    """`parts` are HTML already."""
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"{element('title', title)}\n<style>\n{style}</style>\n<body>\n{element('h1', title)}\n"
        + "\n".join(parts)
        + "\n</body>\n</html>\n"
    )


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """The first row's keys are the headings."""

    def cell(tag: str, heading: str, text: str) -> str:
        return f"""<{tag}{' class="words"' if heading in WORD_COLUMNS else ""}>{escape(text)}</{tag}>"""

    head = "".join(cell("th", heading, heading) for heading in rows[0])
    body = "\n".join("<tr>" + "".join(cell("td", *item) for item in row.items()) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></div>'


def environment_line(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    return element("p", f"Measured on {environment.device.name}, with {versions}.")


def rejections_part(rejections: Sequence[Rejection]) -> str:
    if not rejections:
        return element("p", "No tactic was rejected.")
    rows = [{"Bucket": f"{r.tokens:,}", "Tactic": params_text(r.params), "Reason": r.reason} for r in rejections]
    summary = element("summary", f"Rejected tactics ({len(rows):,})")
    return f"<details{' open' if len(rows) <= 10 else ''}>{summary}{table(rows)}</details>"
