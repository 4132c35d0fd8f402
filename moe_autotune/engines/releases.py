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

    def having(self, flag: str) -> list[str]:
        """The versions whose parser takes that very spelling."""
        return [version for version in self.versions if flag in _spellings(self.folder, version)]

    def has_flag(self, release: Release, flag: str) -> bool:
        return flag in _spellings(self.folder, release.nearest or self.versions[-1])

    def has_variable(self, release: Release, name: str) -> bool:
        """Whether it is among those that the release parses at its start."""
        return f"${name}" in self.facts("flags", release)

    def has_had(self, start: str) -> bool:
        """Whether any release has a flag that starts so."""
        return any(flag.startswith(start) for version in self.versions for flag in _spellings(self.folder, version))

    def choices(self, release: Release, flag: str) -> tuple[str, ...] | None:
        """The only values that its parser takes for a flag, by its first spelling. None if it has no such list."""
        rule = self.facts("flags", release).get(flag, {})
        return tuple(rule["words"]) if rule.get("kind") == "word" else None

    def successors(self, flag: str) -> list[str]:
        """What the engine told users to write instead while it retired a flag, from the latest."""
        rules = (change.get("set", {}).get(flag, {}) for change in _changes(self.folder / "flags.json").values())
        return [rule["successor"] for rule in rules if "successor" in rule][::-1]

    def named(self, version: str, source: Source = "flag") -> Release:
        """The release with that version. One that we lack gets the rules of the last before it, or of our oldest."""
        if not (parts := _VERSION.fullmatch(version.lower())):
            raise InputError(f"{shown(version)} is no version of {self.package}. Write it like {self.versions[-1]}.")
        numbers = _numbers(version)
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
        if reported := self._reported(logged or "", "log"):
            return reported
        if tagged := self.version_in(image or ""):
            return self.named(tagged, "image")
        return self.installed() or self.named(self.versions[-1], "assumed")

    def installed(self) -> Release | None:
        found = next(iter(metadata.distributions(name=self.package)), None)
        return self._reported(found.version, "installed") if found else None

    def _reported(self, version: str, source: Source) -> Release | None:
        """A build from a checkout without tags calls itself 0.1.dev or 0.0.0, which says nothing of its age."""
        return self.named(version, source) if _VERSION.fullmatch(version) and _numbers(version) >= (0, 2) else None

    def is_tunable(self, release: Release) -> bool:
        """Whether `tune` and the plugins work on it, or for one newer than we know, may."""
        return release.rules >= self.oldest_tuned

    def version_in(self, image: str) -> str | None:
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


@functools.cache
def _spellings(folder: Path, version: str) -> set[str]:
    """The flags that one release takes, and the keys of their JSON, as `--flag.key`."""
    facts = read_facts(folder / "flags.json", version)
    flags = {flag for flag, rule in flag_rules(facts).items() if not rule.get("removed")}
    return flags | {path + key for path, keys in facts.items() if path.endswith(".") for key in keys}


def flag_rules(facts: Facts) -> dict[str, Facts]:
    """Each spelling's rule, with the flag's first spelling as its `name`."""
    flags = {name: {**rule, "name": name} for name, rule in facts.items() if is_flag_fact(name)}
    return {spelling: rule for name, rule in flags.items() for spelling in (name, *rule.get("also", ()))}


def is_flag_fact(name: str) -> bool:
    """`--flag.` holds the keys of that flag's JSON, and `$NAME` the rule of a variable."""
    return name.startswith("-") and "." not in name


def _numbers(version: str) -> tuple[int, ...]:
    found = re.search(_NUMBERS, version)
    assert found, version
    return tuple(int(number or 0) for number in found.groups())
