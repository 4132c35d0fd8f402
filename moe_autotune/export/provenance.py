"""What every export gives back, and the provenance record that lets `verify` check its folder later."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moe_autotune.cache import TacticCache
from moe_autotune.core.errors import InputError
from moe_autotune.core.files import exists, read_text
from moe_autotune.core.records import RECORDED_IF_SET, from_record, to_record
from moe_autotune.core.stored_format import MAX_STORED_BYTES, StoredFormat
from moe_autotune.server.change import Change

PROVENANCE_NAME = "moe-autotune-export.json"
FORMAT = StoredFormat("moe-autotune export", 2, "record of an export", "Delete it and export again.")


@dataclass(frozen=True, kw_only=True)
class Export:
    """One backend's results, written for one engine, and what makes them take effect."""

    backend: str
    files: tuple[Path, ...]  # absolute; the provenance record is not among them
    change: Change = field(default_factory=Change)  # to the server
    notes: tuple[str, ...] = ()

    @property
    def environment(self) -> Mapping[str, str]:
        return self.change.variables

    @property
    def flags(self) -> tuple[str, ...]:
        return self.change.flag_words


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Where an export came from. It is a file of its own because engines refuse keys that they do not know."""

    engine: str
    caches: tuple[TacticCache, ...]  # each cut down to one exported backend
    files: Mapping[str, str]  # each Triton table's path within the folder, and its `content_digest`
    is_trimmed: bool = field(default=False, metadata=RECORDED_IF_SET)  # to what one server reads, all of it in `files`

    def __post_init__(self) -> None:
        if not self.engine.isidentifier():
            raise InputError(f"engine cannot be {self.engine!r:.60}")
        if not self.caches:
            raise InputError("it lists no caches")
        for name in self.files:
            check_inside(name)

    @classmethod
    def load(cls, folder: Path) -> "Provenance":
        """Read a folder's record. Raises `CacheError`, naming the file, if it is damaged."""
        with FORMAT.reading(folder / PROVENANCE_NAME) as record:
            return from_record(cls, record)

    @classmethod
    def find(cls, folder: Path) -> "Provenance | None":
        """As `load`, but None for a folder that holds no export."""
        return cls.load(folder) if exists(folder / PROVENANCE_NAME) else None

    def save(self, folder: Path) -> None:
        written = FORMAT if self.is_trimmed else FORMAT._replace(version=1)  # which lacks only `is_trimmed`
        written.save(folder / PROVENANCE_NAME, to_record(self))


def check_inside(name: str) -> None:
    """Refuse a path that text from a file has steered out of the export."""
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise InputError(f"the file {name!r:.100} lies outside the export")


def text_digest(text: str) -> str:
    values = json.loads(text)
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def content_digest(path: Path) -> str:
    """A digest of a JSON file's values and their order, whatever its layout. Raises `InputError`."""
    read_text(path, MAX_STORED_BYTES)  # refuses a missing or oversized file
    try:
        # As strictly as the engines read it: they raise on a byte order mark.
        return text_digest(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON that an engine can read: {error}.") from None
