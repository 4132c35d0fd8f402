"""An engine's releases: which ones we know, and the facts that `python -m tests.releases` drew from their code."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from moe_autotune.core.errors import InputError
from moe_autotune.core.values import shown
from moe_autotune.server.release import Release, Source

Facts = Mapping[str, Any]

_NUMBERS = r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?"
# After the numbers: what makes it another release or a nightly, and then the label of a build, such as +cu130.
_VERSION = re.compile(
    rf"v?{_NUMBERS}(?P<stage>[.-]?[a-z][a-z0-9.]{{0,40}}|(?:\.\d+)+)?(?:\+[\w.+-]{{1,60}})?", re.ASCII
)
_TAG = re.compile(r"v?(\d+\.\d+\.\d+(?:\.post\d+|rc\d+)?)(?:-[\w.-]+)?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Releases:
    """The releases of one engine. Each part of their facts is one file, `PART.json`, in `folder`."""

    package: str
    folder: Path
    oldest_tuned: tuple[int, ...]  # `tune` and the plugins do not work on an older one
    repository: str  # a regular expression for its makers' images, whose tags name its releases

    @property
    def versions(self) -> list[str]:
        """Those whose facts we have, from the oldest."""
        return list(_changes(self.folder / "flags.json"))

    def facts(self, part: str, release: Release) -> Facts:
        return read_facts(self.folder / f"{part}.json", release.nearest or self.versions[-1])

    def named(self, version: str, source: Source = "flag") -> Release:
        """The release with that version. One that we lack gets the rules of the last before it, or of our oldest."""
        if not (parts := _VERSION.fullmatch(version.lower())):
            raise InputError(f"{shown(version)} is no version of {self.package}. Write it like {self.versions[-1]}.")
        numbers = _numbers(version.lower().removeprefix("v"))
        series = [known for known in self.versions if _numbers(known)[:2] == numbers[:2]]
        if parts[3] is None and len(series) == 1:  # 1.0 can only mean 1.0.1
            numbers = _numbers(series[0])
        public = ".".join(map(str, numbers)) + (parts["stage"] or "")
        earlier = [known for known in self.versions if _numbers(known) <= numbers] or self.versions[:1]
        nearest = public if public in self.versions else earlier[-1]
        is_short = parts[3] is None and nearest == public
        return Release(
            version=public if is_short else version.lstrip("vV"),
            source=source,
            is_known=nearest == public,
            nearest=nearest,
            rules=_numbers(nearest),
        )

    def find(self, *, given: str | None = None, logged: str | None = None, image: str | None = None) -> Release:
        """The release by the first of these that names one, else the installed one, else the newest."""
        if given:
            return self.named(given)
        if logged and _VERSION.fullmatch(logged):
            return self.named(logged, "log")
        if tagged := self._version_in(image or ""):
            return self.named(tagged, "image")
        return self.installed() or self.named(self.versions[-1], "assumed")

    def installed(self) -> Release | None:
        found = next(iter(metadata.distributions(name=self.package)), None)
        return self.named(found.version, "installed") if found and _VERSION.fullmatch(found.version) else None

    def is_tunable(self, release: Release) -> bool:
        """Whether `tune` and the plugins work on it, or for one newer than we know, may."""
        return release.rules >= self.oldest_tuned

    def _version_in(self, image: str) -> str | None:
        """`latest` and nightlies name none, and anybody else's image has versions of its own."""
        repository, _, tag = image.partition("@")[0].rpartition(":")
        is_makers = re.fullmatch(rf"(?:.+/)?(?:{self.repository})", repository)
        found = _TAG.fullmatch(tag) if is_makers else None
        return found[1] if found else None


@functools.cache
def read_facts(path: Path, version: str) -> Facts:
    """One release's facts. The file holds, for each release in turn, only what differs from the one before."""
    facts: dict[str, Any] = {}
    for each, change in _changes(path).items():
        facts |= change.get("set", {})
        for key in change.get("drop", ()):
            del facts[key]
        if each == version:
            return facts
    raise KeyError(f"{path.name} lacks release {version}")


@functools.cache
def _changes(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(_NUMBERS, version)
    assert found, version
    return tuple(int(number or 0) for number in found.groups())
