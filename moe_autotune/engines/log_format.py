"""The terms in which an engine's folder describes its log. `readers.log` does the reading."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_autotune.core.units import GIB
from moe_autotune.server.change import Change
from moe_autotune.server.deployment import Deployment
from moe_autotune.server.start_log import Cause, Figures, Limit, Phase

NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
COUNT = r"\d[\d,]{0,15}"

Arguments = Mapping[str, Any]


class Line(NamedTuple):
    """A kind of line. Each named group of its pattern is a fact."""

    words: str  # what it always holds, by which it is found without a regular expression
    pattern: str = ""
    begins: Phase | None = None


class Facts:
    """The values of each named group, in the log's order."""

    def __init__(self) -> None:
        self._found: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def add(self, groups: Mapping[str, str | None], process: str = "") -> None:
        for name, value in groups.items():
            if value is not None:
                self._found[name].append((process, value))

    def texts(self, name: str) -> list[str]:
        return [value for _, value in self._found[name]]

    def first(self, name: str) -> str | None:
        return next(iter(self.texts(name)), None)

    def counts(self, name: str) -> list[int]:
        return [int(text.replace(",", "")) for text in self.texts(name)]

    def sizes_bytes(self, name: str) -> list[int]:
        """Of values in GiB."""
        return [round(float(text) * GIB) for text in self.texts(name)]

    def totals_bytes(self, *names: str) -> list[int]:
        """The same, summed for each process."""
        totals: dict[str, int] = defaultdict(int)
        for name in names:
            for process, text in self._found[name]:
                totals[process] += round(float(text) * GIB)
        return list(totals.values())


class KnownError(NamedTuple):
    """An error that we can explain. Its pattern's groups are facts too, and hold only numbers.

    `needed` and `left`, in GiB, say by how much a cache fell short.
    """

    pattern: str
    cause: Cause
    what: str  # what went wrong, as a clause. It is formatted with the groups.
    limit: Callable[[Mapping[str, str]], Limit | None] = lambda groups: None
    change: Change | None = None
    phase: Phase | None = None  # in which it is raised, if only in one


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    """The reader itself knows the facts `version`, `table`, `missing_table`, `gpu_gib` and `has_cache`."""

    prefix: str  # a pattern for what starts a line, with the groups `process` and `level`
    stamp: str  # a pattern for what marks a text as a log
    signs: str  # a pattern for what only this engine's log holds
    opening: Line  # the line that lists the arguments; its pattern ends at their bracket
    summary: Line | None = None  # a later one that has some of them, for a log without the first
    # The arguments as a user would give them, from those of the two lines, and the other facts.
    given: Callable[[Arguments, Arguments, Facts], dict[str, Any]]
    lists_defaults: bool  # whether the arguments include those that nobody gave
    lines: tuple[Line, ...]
    figures: Callable[[Facts, Arguments], Figures]
    bundled_tables: str  # a pattern for the paths of the tables that come with it
    fatal_words: tuple[str, ...]  # what announces a traceback that ends the server
    fatal_frames: tuple[str, ...]  # the functions through which only such a traceback passes
    frames: Mapping[str, Phase]  # the first of these functions that a traceback has gives its phase
    errors: tuple[KnownError, ...]
    echoes: str  # a pattern for the errors that only follow from another process's
    more_detail: Change  # to its log
    no_graphs: Callable[[Deployment], Change]
