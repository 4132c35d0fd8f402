"""The mark that `bench` leaves beside results with which a whole server was slower, or crashed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.cache.selection import Results
from moe_autotune.core.environment import Environment
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import from_record, to_record
from moe_autotune.core.stored_format import StoredFormat
from moe_autotune.core.values import printable
from moe_autotune.planning.job import all_shares

SUFFIX = ".withdrawn.json"
FORMAT = StoredFormat("moe-autotune withdrawal", 1, "withdrawal", "Delete it, and run `moe-autotune bench` again.")


@dataclass(frozen=True, kw_only=True)
class Withdrawal:
    """It outlasts a new tuning, which would mostly find the same, but not another GPU or release."""

    engine: str
    release: str | None  # of the engine, when the results were tuned
    gpu: str
    backend: str
    problem: Problem
    reason: str  # to follow "the whole server"

    def save(self, path: Path) -> None:
        FORMAT.save(path, to_record(self))

    @classmethod
    def load(cls, path: Path) -> "Withdrawal":
        """Raises `CacheError`, naming the file."""
        with FORMAT.reading(path) as record:
            return from_record(cls, record)


def why_withdrawn(
    folder: Path, engine: str | None, backend: str, problem: Problem, tuned_with: Environment
) -> str | None:
    """As a clause, if a mark in the folder covers those results. `engine` is None for any."""
    for path in sorted(folder.glob(f"[!.]*{SUFFIX}")):
        mark = Withdrawal.load(path)
        tuning = engine or mark.engine, tuned_with.versions.get(mark.engine), tuned_with.device.name, backend
        if tuning == (mark.engine, mark.release, mark.gpu, mark.backend) and problem in all_shares(mark.problem):
            return f"in `bench`, the whole server {printable(mark.reason)}. To overrule that, delete {path}"
    return None


def withdrawals_of(path: Path, engine: str | None, served: Iterable[Results]) -> Iterator[str]:
    """A sentence for each of those results that is withdrawn. They were read from that file or folder."""
    folder = path if path.is_dir() else path.parent
    for results in served:
        if why := why_withdrawn(folder, engine, results.backend, results.problem, results.cache.environment):
            yield f"The {results.backend} results are withdrawn: {why}."
