"""A sweep's results, and their JSON and CSV files. docs/reference.md describes them."""

import csv
import io
import json
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from moe_autotune.cache import Rejection
from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import read_text, write_atomically
from moe_autotune.core.records import plain_number, to_record
from moe_autotune.core.units import MIB
from moe_autotune.core.values import key_name, parse_count, parse_number, printable

FORMAT = "moe-autotune sweep"
FORMAT_VERSION = 1
MAX_RESULTS_BYTES = 128 * MIB

_LABELS = ("model", "layout", "precision", "backend", "routing")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    """One case. Only an `ok` one has figures."""

    model: str
    layout: str
    precision: str
    backend: str
    routing: str
    tokens: int
    status: str  # ok, skipped, failed, or planned if the sweep has not come to it
    reason: str = ""
    position: str = ""  # at, between or above the buckets
    bucket: int | None = None
    pieces: int | None = None
    tactic: str = ""
    latency_us: float | None = None
    spread_us: float | None = None
    default_latency_us: float | None = None
    gain: float | None = None
    tflop_per_s: float | None = None
    gb_per_s: float | None = None
    roofline_us: float | None = None
    over_roofline: float | None = None
    estimated_bytes: int | None = None
    measured_bytes: int | None = None
    samples: int | None = None  # the timings behind `latency_us`
    rejections: tuple[Rejection, ...] = ()  # in its bucket; not in the CSV

    @property
    def series(self) -> str:
        return ", ".join(getattr(self, name) for name in _LABELS)

    @property
    def case(self) -> str:
        """What identifies it from one run to the next."""
        return f"{self.series}, {self.tokens:,} tokens"


@dataclass(frozen=True)
class SweepResults:
    name: str
    environment: Environment
    rows: tuple[SweepRow, ...]

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": FORMAT_VERSION, **to_record(self)}

    def save(self, folder: Path) -> None:
        write_atomically(folder / "results.json", json.dumps(self.record(), indent=1, allow_nan=False) + "\n")
        write_atomically(folder / "results.csv", self._csv())

    def _csv(self) -> str:
        names = [field.name for field in fields(SweepRow) if field.name != "rejections"]
        environment = {"device": self.environment.device.name, **self.environment.versions}
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*names, *environment])
        for row in self.rows:
            writer.writerow(map(_cell, [*(getattr(row, name) for name in names), *environment.values()]))
        return text.getvalue()


def read_latencies(source: Path) -> list[SweepRow]:
    """The cases that ran, with latency and spread, from a sweep's folder or either of its results files."""
    path = source / "results.json" if source.is_dir() else source
    text = read_text(path, MAX_RESULTS_BYTES)
    try:
        records = _json_rows(text) if text.lstrip().startswith("{") else _csv_rows(text)
        return [_timed_row(record) for record in records if str(record["status"]).lower() == "ok"]
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    except (ValueError, LookupError, TypeError, RecursionError, csv.Error):
        raise InputError(
            f"{path} is not a sweep's results, or is damaged. Give the folder that a sweep wrote."
        ) from None


def _json_rows(text: str) -> list[dict[str, Any]]:
    record = json.loads(text)
    if record["format"] == FORMAT and plain_number(record["version"]) != FORMAT_VERSION:
        raise InputError(f"this release reads version {FORMAT_VERSION} of the results only. Upgrade moe-autotune.")
    return record["rows"]


def _csv_rows(text: str) -> list[dict[str, Any]]:
    text = text[text.rfind("\n", 0, text.lower().index("latency_us")) + 1 :]  # from the header on
    delimiter = max(",;\t", key=text.partition("\n")[0].count)  # spreadsheets save with any of these
    header, *lines = (line for line in csv.reader(io.StringIO(text), delimiter=delimiter) if any(map(str.strip, line)))
    names = [key_name(name) for name in header]
    rows = [dict(zip(names, (cell.strip().removeprefix("'") for cell in line), strict=False)) for line in lines]
    if delimiter == ";":  # which spreadsheets use where the decimal mark is a comma
        for row in rows:
            row |= {name: cell.replace(",", ".") for name, cell in row.items() if name.endswith("_us")}
    return rows


def _timed_row(record: dict[str, Any]) -> SweepRow:
    labels: dict[str, Any] = {name: printable(str(record[name]).replace("\xa0", " ")) for name in _LABELS}
    return SweepRow(
        **labels,
        tokens=parse_count(record["tokens"], "tokens"),
        status="ok",
        latency_us=parse_number(record["latency_us"], "latency_us"),
        spread_us=parse_number(record["spread_us"] or 0, "spread_us"),
        default_latency_us=parse_number(record.get("default_latency_us") or 0, "default_latency_us") or None,
        samples=parse_count(record.get("samples") or 0, "samples", least=0) or None,
    )


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, max(3 - math.floor(math.log10(value)), 2)) if value > 0 else 0
    # An apostrophe keeps a spreadsheet from running a user's text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
