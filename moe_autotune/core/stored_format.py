"""JSON files that name their format and its version."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.files import read_text, write_atomically
from moe_autotune.core.units import MIB

MAX_STORED_BYTES = 16 * MIB


class StoredFormat(NamedTuple):
    name: str
    version: int  # the newest; each adds only optional fields to the one before
    holds: str  # to follow "it holds no"
    fix: str  # for a file that cannot be used, as a sentence

    def record(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def save(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_atomically(path, json.dumps(self.record(fields), indent=1, allow_nan=False) + "\n")

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[dict[str, Any]]:
        """The file's fields. A fault in it, or one that the block finds, raises a `CacheError` that names the file."""
        try:
            record = json.loads(read_text(path, MAX_STORED_BYTES))
            if not isinstance(record, dict) or record.pop("format", None) != self.name:
                raise InputError(f"it holds no {self.holds}")
            if (version := record.pop("version", None)) not in range(1, self.version + 1):
                raise InputError(f"it has format version {version!r:.20}, and this release reads up to {self.version}")
            yield record
        except (ValueError, RecursionError) as error:
            raise CacheError(f"Cannot use {path}: {str(error).rstrip('.')}. {self.fix}") from None
