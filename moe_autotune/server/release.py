"""The release of its engine that a deployment runs."""

import sys
from dataclasses import dataclass
from typing import Literal

Source = Literal["flag", "log", "image", "installed", "assumed"]


@dataclass(frozen=True, kw_only=True)
class Release:
    """`Engine.releases` makes one from a version. Only the engine's own folder compares `rules`."""

    version: str  # as given or found
    source: Source
    is_known: bool  # whether we have its own facts
    nearest: str  # the version whose facts stand for it: its own, if it is known
    rules: tuple[int, ...]  # that version's major, minor and micro, such as (0, 30, 0)


# For a deployment that was not read from a user's settings: whichever release is its engine's newest.
NEWEST = Release(version="", source="assumed", is_known=True, nearest="", rules=(sys.maxsize,))
