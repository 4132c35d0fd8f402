"""A cache's versioned JSON file, before any backend has looked at its part. docs/reference.md describes it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.core.environment import Environment
from moe_autotune.core.errors import CacheError, InputError
from moe_autotune.core.files import read_text
from moe_autotune.core.problem import Problem
from moe_autotune.core.records import from_record, plain_number, to_record
from moe_autotune.core.stored_format import MAX_STORED_BYTES

FORMAT = "moe-autotune cache"
FORMAT_VERSION = 2  # adds only optional fields to version 1


@dataclass(frozen=True, kw_only=True)
class CacheFile:
    problem: Problem
    environment: Environment
    recommended: str
    backends: Mapping[str, Any]  # each as plain JSON, so that one which we cannot read is written back as it was

    @classmethod
    def load(cls, path: Path) -> "CacheFile":
        """Raises `CacheError`, naming the file, if it is missing, damaged or of a later format."""
        record = _read_json(path)
        if not isinstance(record, dict) or record.pop("format", None) != FORMAT:
            raise CacheError(f"{path} is not a moe-autotune cache. Give a file that `moe-autotune tune` wrote.")
        version = plain_number(record.pop("version", None))
        if version not in (1, FORMAT_VERSION):
            raise CacheError(
                f"{path} has format version {version!r:.20}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade moe-autotune, or tune again."
            )
        try:
            return from_record(cls, record)
        except (ValueError, RecursionError) as error:
            raise damage_error(path, error) from None

    def text(self) -> str:
        record = {"format": FORMAT, "version": FORMAT_VERSION, **to_record(self)}
        return json.dumps(record, indent=1) + "\n"


def damage_error(path: Path, cause: object) -> CacheError:
    reason = str(cause).rstrip(".")
    return CacheError(f"{path} is damaged: {reason}. Run `moe-autotune tune` again to rebuild it.")


def _read_json(path: Path) -> Any:
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
        raise CacheError(f"{path} is a folder. Give a *.cache.json file in it, or use TunedMoE.from_folder.")
    try:
        return json.loads(read_text(path, MAX_STORED_BYTES))
    except InputError as error:
        raise CacheError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise damage_error(path, error) from None
